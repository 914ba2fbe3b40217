// The tag tree and its search. Only the rows in sight are fetched, drawn and watched.

import { get } from "./api.js";
import { afterPause, button, choices, element, setText } from "./dom.js";
import { counted, qualityText, timeText, toneOf, valueText, visible } from "./format.js";
import { live } from "./live.js";
import { remember } from "./route.js";
import { tagDetail } from "./tag-detail.js";
import { Branch } from "./tag-tree.js";
import { VirtualList } from "./virtual-list.js";

const LONGEST_IN_ROW = 120; // characters
const RENEWED_EVERY = 30_000; // ms

function makeRow() {
  const cells = ["name", "value", "muted", "quality", "time.muted"].map((kind) => element(`span.${kind}`));
  return element("div.row", { role: "treeitem" }, cells);
}

function paintRow(row, { branch, place, entry, open }) {
  const [name, value, unit, quality, time] = row.children;
  const reading = entry?.tag && live.values.get(entry.tag);
  const bad = entry?.path && live.overview?.devices.find((each) => each.name === entry.path)?.bad;
  row.style.setProperty("--depth", branch.depth);
  row.ariaLevel = branch.depth + 1;
  row.ariaPosInSet = place + 1;
  row.ariaSetSize = branch.total;
  row.ariaExpanded = entry && !entry.tag ? open : null;
  setText(name, entry ? visible(entry.label ?? entry.tag) : "…");
  setText(value, reading ? valueText(reading.value, entry.type, LONGEST_IN_ROW) : "");
  setText(unit, entry?.unit ?? "");
  setText(quality, reading ? qualityText(reading) : bad ? counted(bad, "Bad tag") : "");
  setText(time, reading ? timeText(reading.time) : "");
  quality.className = reading ? `badge ${toneOf(reading.status)}` : bad ? "badge warn" : "";
  quality.title = quality.textContent;
  name.title = entry?.description ?? "";
}

export function tagsView(me) {
  let filter = {};
  let root = null;
  let known = live.overview; // what was last said of the tags
  let mayBeOld = false;
  let failed = false;
  let settling = null;

  const list = new VirtualList(
    { role: "tree", "aria-label": "Tags", onkeydown: pressed, onclick: clicked },
    { make: makeRow, paint: (row, index) => paintRow(row, root.at(index)), moved: settleSoon },
  );
  const detail = tagDetail(me, () => {
    note();
    settleSoon();
  });
  const search = element("input", {
    type: "search",
    placeholder: "Search names and descriptions  ( / )",
    "aria-label": "Search tags",
    oninput: afterPause(150, () => node.isConnected && apply({ ...filter, search: search.value.trim() })),
    onkeydown: (event) => {
      if (event.key !== "ArrowDown" && event.key !== "Enter") return;
      event.preventDefault();
      list.node.focus();
      list.point(0);
    },
  });
  const qualities = choices(
    "Quality",
    [
      ["All", ""],
      ["Bad only", "true"],
    ],
    (bad) => apply({ ...filter, bad }),
  );
  const device = button("", () => apply({ ...filter, device: "" }), { title: "Show the tags of all devices" });
  const found = element("span.muted", { role: "status" });
  const failure = element("p.notice.bad", { role: "alert" });
  const heads = ["Name", "Value", "Unit", "Quality", "Changed"].map((title) => element("span", title));
  const node = element(
    "div.view",
    element("div.toolbar", search, qualities.node, device, found),
    failure,
    element("div.browser", element("section.panel.tag-list", element("div.heads", heads), list.node), detail.node),
  );

  const filtered = () => Object.values(filter).some(Boolean);

  function note() {
    if (node.isConnected) remember("tags", { ...filter, tag: detail.name });
  }

  function apply(wanted) {
    const same = root && JSON.stringify(wanted) === JSON.stringify(filter);
    filter = wanted;
    qualities.choose(filter.bad);
    node.classList.toggle("only-bad", Boolean(filter.bad));
    device.hidden = !filter.device;
    setText(device, `Device: ${filter.device} ×`);
    note();
    if (same) return;
    const ask = filtered()
      ? (_, offset, limit) => get("tags", { ...wanted, offset, limit })
      : (path, offset, limit) => get("tree", { path, offset, limit });
    const branch = new Branch({ ask, changed: (error) => branch === root && changed(error) });
    root = branch;
    setText(found, "");
    list.resize(0);
    list.rewind();
    root.fetch(0);
  }

  function changed(error) {
    failed = Boolean(error);
    setText(failure, error && live.current ? error.message : "");
    if (root.total !== null)
      setText(found, filtered() || !root.total ? counted(root.total, filter.bad ? "Bad tag" : "tag") : "");
    list.resize(root.size);
    settle();
  }

  /** Scrolling asks the gateway a few times a second, and not for each frame. */
  function settleSoon() {
    settling ??= setTimeout(settle, 80);
  }

  function settle() {
    clearTimeout(settling);
    settling = null;
    if (!node.isConnected) return;
    const names = detail.name ? [detail.name] : [];
    const [first, end] = list.inSight;
    for (let index = first; index < end; index++) {
      const { branch, place, entry } = root.at(index);
      branch.fetch(place);
      if (entry?.tag) names.push(entry.tag);
    }
    live.watch(names);
  }

  function activate(index) {
    const { branch, place, entry } = root.at(index);
    if (entry?.tag) detail.open(entry.tag);
    else if (entry) branch.toggle(place, entry);
    list.resize(root.size);
  }

  function clicked({ target }) {
    const row = target.closest(".row");
    if (!row) return;
    const index = Number(row.dataset.index);
    list.point(index);
    activate(index);
  }

  function pressed(event) {
    if (event.ctrlKey || event.altKey || event.metaKey || !list.count) return;
    const target = list.target(event.key);
    const { branch, entry, open } = root.at(Math.max(list.cursor, 0));
    if (target !== null) list.point(target);
    else if (list.cursor < 0) return;
    else if (event.key === "Enter" || event.key === " ") activate(list.cursor);
    else if (event.key === "ArrowRight") open ? list.point(list.cursor + 1) : entry?.tag || activate(list.cursor);
    else if (event.key === "ArrowLeft") open ? activate(list.cursor) : branch.parent && list.point(branch.row);
    else if (event.key === "Escape") detail.open(null);
    else return;
    event.preventDefault();
  }

  function refetch() {
    if (!node.isConnected) return;
    mayBeOld = false;
    root.outdate();
    detail.renew();
    settle();
  }

  document.addEventListener("keydown", (event) => {
    if (event.key !== "/" || !node.isConnected || event.target.closest("input, dialog")) return;
    event.preventDefault();
    search.select();
  });
  // One tag may turn Bad as another turns Good, and leave the counts as they were.
  setInterval(() => live.current && (filter.bad || mayBeOld) && refetch(), RENEWED_EVERY);
  live.addEventListener("values", () => node.isConnected && list.draw());
  live.addEventListener("contact", () => live.current && refetch());
  live.addEventListener("overview", () => {
    const [before, now] = [known ?? live.overview, live.overview];
    const badCounts = ({ bad_tags: all, devices }) => String([all, devices.map(({ bad }) => bad)]);
    known = now;
    mayBeOld ||= badCounts(before) !== badCounts(now); // some tags get their type with their first value
    if (failed || before.edition !== now.edition || before.tags !== now.tags || (filter.bad && mayBeOld)) refetch();
  });

  return {
    node,
    enter(query) {
      const before = root;
      apply(Object.fromEntries(["search", "device", "bad"].map((key) => [key, query.get(key) ?? ""])));
      search.value = filter.search;
      detail.open(query.get("tag"));
      if (root === before) refetch();
      list.draw();
    },
    leave() {},
  };
}
