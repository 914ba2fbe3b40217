"""The config, its tag files and its recipes in a backup."""

import asyncio
import shutil

import pytest

from pipeline.config.disabled import DisabledDevices
from pipeline.config.files import are_on_disk
from pipeline.config.load import load_plan
from pipeline.config.sources import Sources
from pipeline.runtime.kept import KeptValues
from tests.supervisor.test_backup import RECIPE, archive_of
from tests.support.gateway import ringway

FILES = {
    "line.yaml": "name: line\ndevices:\n  plc: {driver: modbus, host: a, tags_file: [tags/plc.csv, ../common.csv]}\n"
    "jobs: {stations: {cell: {}}, recipes: [recipes]}\n",
    "tags/plc.csv": "name,address,type\ngo,hr0,int16\n",
    "../common.csv": "name,address,type,writable\nout,hr1,int16,true\n",
    "recipes/press.yaml": RECIPE,
}
STORES = ("memory.sqlite", "calculated.sqlite")


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    home = tmp_path_factory.mktemp("old") / "etc"
    home.mkdir()
    for name, text in FILES.items():
        (home / name).parent.mkdir(exist_ok=True)
        (home / name).write_text(text)
    assert ringway("device", "disable", home / "line.yaml", "plc").returncode == 0
    for store in STORES:
        asyncio.run(KeptValues(home / "state/line" / store).save({"count": b"7"}))
    file = tmp_path_factory.mktemp("usb") / "line.tar.gz"
    assert "4 config files" in ringway("backup", home / "line.yaml", file).stdout
    shutil.rmtree(home.parent)
    return file


def texts(home):
    return {name: (home / name).read_text() for name in FILES if (home / name).exists()}


def test_a_bare_box_gets_it_all_and_nothing_is_written_outside_the_configs_directory(archive, tmp_path):
    home = tmp_path / "etc"
    told = ringway("restore", home / "line.yaml", archive).stdout
    assert texts(home) == {name: text for name, text in FILES.items() if name != "../common.csv"}
    [common] = (home / "line.yaml.from-backup").rglob("common.csv")
    assert str(common) in told
    shutil.copy(common, tmp_path)
    state_dir = load_plan(home / "line.yaml").settings.state_dir
    assert DisabledDevices(state_dir).names() == {"plc"}
    assert [KeptValues(state_dir / store).load() for store in STORES] == [{"count": b"7"}] * 2


def test_a_config_that_differs_is_left_alone_unless_asked_and_even_then_is_kept(archive, tmp_path):
    (config := tmp_path / "line.yaml").write_text("name: other\n")
    assert "left as it is" in ringway("restore", config, archive).stdout
    assert texts(tmp_path) == {"line.yaml": "name: other\n"} and any((tmp_path / "state/other").iterdir())
    assert len(texts(tmp_path / "line.yaml.from-backup")) == 3

    (tmp_path / "state/other").rename(tmp_path / "state/line")
    assert "is not empty" in ringway("restore", config, archive, "--replace-config").stderr
    assert config.read_text() == "name: other\n"
    shutil.rmtree(tmp_path / "state")
    assert ringway("restore", config, archive, "--replace-config").returncode == 0
    assert len(texts(tmp_path)) == 3 and config.read_text() == FILES["line.yaml"]
    assert (tmp_path / "line.yaml.before-restore").read_text() == "name: other\n"


def test_a_backup_that_is_cut_short_puts_back_no_config(archive, tmp_path):
    (tmp_path / "cut").write_bytes(archive.read_bytes()[:-12])
    assert "is damaged" in ringway("restore", tmp_path / "line.yaml", tmp_path / "cut").stderr
    assert not texts(tmp_path)


def test_a_backup_of_the_first_format_restores_to_a_config_that_exists(tmp_path):
    (tmp_path / "old").write_bytes(archive_of(**{"ringway-backup-format": b"1\n", "users.json": b"{}"}))
    assert "holds no config" in ringway("restore", tmp_path / "line.yaml", tmp_path / "old").stderr
    (tmp_path / "line.yaml").touch()
    assert ringway("restore", tmp_path / "line.yaml", tmp_path / "old").returncode == 0
    assert (tmp_path / "state/line/users.json").read_text() == "{}"


@pytest.mark.parametrize("edited", ["line.yaml", "tags/plc.csv", "recipes/press.yaml", "recipes/new.yaml"])
def test_the_running_files_stand_for_those_on_the_disk_only_until_one_is_edited(tmp_path, edited):
    home = tmp_path / "etc"
    for name, text in FILES.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text)
    with (sources := Sources()).in_use():
        load_plan(home / "line.yaml")
    assert are_on_disk(sources, home / "line.yaml")
    assert not are_on_disk(sources, home / "other.yaml")
    (home / edited).write_text("# edited\n")
    assert not are_on_disk(sources, home / "line.yaml")
    (home / "line.yaml").unlink()
    assert not are_on_disk(sources, home / "line.yaml")
