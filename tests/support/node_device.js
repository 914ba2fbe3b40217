// A node-opcua server for the client driver's tests. Each line on stdin is a command, and gets a line that starts with =.
const ua = require("node-opcua");
const readline = require("readline");

const { port, directory, limit, trusting, padding, types } = JSON.parse(process.argv[2]);
const WIDE = ["Int64", "UInt64"];

function toVariant(type, value) {
  const one = (each) => {
    if (WIDE.includes(type)) {
      const bits = BigInt.asUintN(64, BigInt(each));
      return [Number(bits >> 32n), Number(bits & 0xffffffffn)];
    }
    return type === "DateTime" ? new Date(Number(BigInt(each) / 1000000n)) : each;
  };
  const many = Array.isArray(value);
  return new ua.Variant({
    dataType: ua.DataType[type],
    arrayType: many ? ua.VariantArrayType.Array : ua.VariantArrayType.Scalar,
    value: many ? value.map(one) : one(value),
  });
}

function fromVariant({ dataType, arrayType, value }) {
  const type = ua.DataType[dataType];
  const one = (each) => {
    if (WIDE.includes(type)) {
      const bits = (BigInt(each[0] >>> 0) << 32n) | BigInt(each[1] >>> 0);
      return String(type === "Int64" ? BigInt.asIntN(64, bits) : bits);
    }
    return type === "DateTime" ? String(BigInt(each.getTime()) * 1000000n) : each;
  };
  return arrayType === ua.VariantArrayType.Array ? Array.from(value, one) : one(value);
}

// A variable below Undated/ has no source time, as on some servers.
const notify = ua.MonitoredItem.prototype._makeDataChangeNotification;
ua.MonitoredItem.prototype._makeDataChangeNotification = function (dataValue) {
  const notification = notify.call(this, dataValue);
  if (String(this.itemToMonitor.nodeId.value).startsWith("Undated/")) notification.value.sourceTimestamp = null;
  return notification;
};

async function main() {
  const serverCertificateManager = new ua.OPCUACertificateManager({
    rootFolder: `${directory}/pki`, automaticallyAcceptUnknownCertificate: trusting,
  });
  const server = new ua.OPCUAServer({
    port, host: "127.0.0.1", hostname: "127.0.0.1", serverCertificateManager, maxConnectionsPerEndpoint: 200,
    nodeset_filename: [ua.nodesets.standard, ...(types ? [types] : [])],
    userCertificateManager: new ua.OPCUACertificateManager({ rootFolder: `${directory}/users` }),
    securityPolicies: [ua.SecurityPolicy.None, ua.SecurityPolicy.Basic256Sha256, ua.SecurityPolicy.Aes256_Sha256_RsaPss],
    userManager: { isValidUser: (name, password) => name === "ann" && password === "sesame" },
    serverCapabilities: {
      maxSessions: 200, minSupportedSampleRate: 10, maxBrowseContinuationPoints: 1,
      operationLimits: {
        maxNodesPerRead: limit, maxNodesPerWrite: limit, maxNodesPerBrowse: limit, maxMonitoredItemsPerCall: limit,
      },
    },
  });
  await server.initialize();
  const space = server.engine.addressSpace;
  if (padding) space.registerNamespace("urn:padding");
  const namespace = space.registerNamespace("urn:plant");
  const find = (name) => namespace.findNode(`s=${name}`);
  const folder = (path) => {
    if (!path) return space.rootFolder.objects;
    const cut = path.lastIndexOf("/");
    return find(path) ||
      namespace.addFolder(folder(path.slice(0, Math.max(cut, 0))), { nodeId: `s=${path}`, browseName: path.slice(cut + 1) });
  };
  const subscriptions = () =>
    Object.values(server.engine._sessions).flatMap((session) => session.publishEngine.subscriptions);
  let writes = 0;
  let calls = [];
  server.on("request", (request) => calls.push(request.schema.name.replace("Request", "")));

  const commands = {
    ...(types && require("./node_structures")(space, namespace, folder)),
    put(name, type, value, code = 0, time = null, access = "CurrentRead | CurrentWrite") {
      let node = find(name);
      if (!node) {
        const cut = name.lastIndexOf("/");
        node = namespace.addVariable({
          componentOf: folder(name.slice(0, cut)), nodeId: `s=${name}`, browseName: name.slice(cut + 1), dataType: type,
          valueRank: Array.isArray(value) ? 1 : -1, minimumSamplingInterval: 0, accessLevel: access, userAccessLevel: access,
          value: toVariant(type, value),
        });
        const write = node.writeValue.bind(node);
        node.writeValue = (...all) => (writes++, write(...all));
      }
      node.setValueFromSource(toVariant(type, value), ua.coerceStatusCode(code), time ? new Date(time) : new Date());
    },
    fill(path, count) {
      for (let at = 0; at < count; at++) commands.put(`${path}/v${at}`, "Int32", at);
    },
    get: (name) => fromVariant(find(name).readValue().value),
    writes: () => writes,
    calls: () => calls.splice(0),
    sessions: () => server.currentSessionCount,
    subscriptions: () => subscriptions().length,
    unacknowledged: () => subscriptions().flatMap((each) => each.getAvailableSequenceNumbers()).length,
    forget_messages: () => subscriptions().forEach((each) => each.getAvailableSequenceNumbers()
      .forEach((number) => each.acknowledgeNotification(number))),
    end_subscriptions: () => Object.values(server.engine._sessions).forEach((session) =>
      session.publishEngine.subscriptions.forEach((each) => session.deleteSubscription(each.id))),
    end_sessions: () => Object.values(server.engine._sessions).forEach((session) =>
      server.engine.closeSession(session.authenticationToken, true, "Forcing")),
    state: (name) => void server.engine.setServerState(ua.ServerState[name]),
    add_namespace: (uri, name, value) => void space.registerNamespace(uri).addVariable({
      organizedBy: space.rootFolder.objects, nodeId: `s=${name}`, browseName: name, dataType: "Int32",
      minimumSamplingInterval: 0, value: toVariant("Int32", value),
    }),
    limit: (limits) => void Object.assign(server.engine.serverCapabilities, limits),
    certificate: () => server.certificateFile,
  };
  await server.start();
  console.log("=null");
  for await (const line of readline.createInterface({ input: process.stdin })) {
    const [name, ...given] = JSON.parse(line);
    console.log(`=${JSON.stringify(commands[name](...given) ?? null)}`);
  }
  process.exit(0);
}

main().catch((error) => {
  console.error(error);
  process.exit(1);
});
