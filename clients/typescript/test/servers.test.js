import assert from "node:assert/strict";
import { once } from "node:events";
import { existsSync, readFileSync, statSync } from "node:fs";
import { createServer as createHttpServer } from "node:http";
import { connect } from "node:net";
import { dirname, join } from "node:path";
import { pipeline } from "node:stream";
import { test } from "node:test";
import { createServer } from "node:tls";
import { URL } from "node:url";

import { Napbox } from "napbox";

import { BINARY, collect, eventually, isSleeping, run, scratch, script, start } from "./support.js";

const key = "a-key-that-only-these-tests-use";
const listSandboxes = script("console.log(await new Napbox().sandboxes())");

async function serve(t, ...args) {
  return JSON.parse((await start(t, BINARY, ["serve", "--json", "--key", key, ...args])).line).address;
}

function commandLine(pid) {
  try {
    return readFileSync(`/proc/${pid}/cmdline`, "utf8").split("\0");
  } catch {
    return [];
  }
}

function privateServerOf(parent) {
  const children = readFileSync(`/proc/${parent}/task/${parent}/children`, "utf8").split(" ");
  return Number(children.find((pid) => commandLine(pid).includes("--private")));
}

test("a private server ends with a killed parent, and leaves no socket", async (t) => {
  const waits = script("await new Napbox().sandboxes(); console.log('ready'); process.stdin.resume()");
  const { child } = await start(t, "node", waits);
  const server = privateServerOf(child.pid);
  const folder = dirname(commandLine(server)[4]);
  assert.equal(statSync(folder).mode & 0o777, 0o700);
  child.kill("SIGKILL");
  await eventually(() => !commandLine(server).includes("--private"));
  assert.equal(existsSync(folder), false);
});

test("a dead private server is replaced, and its command is not run again", async () => {
  const box = await new Napbox().create({ runtime: "bash" });
  const rejected = assert.rejects(box.exec("echo ran >> count; sleep 600"), { code: "connection_failed" });
  await eventually(() => isSleeping(box));
  const server = privateServerOf(process.pid);
  process.kill(server, "SIGKILL");
  await rejected;
  await eventually(() => !existsSync(`/proc/${server}`));
  assert.equal((await box.exec("cat count")).stdout, "ran\n");
});

test("a private server that cannot start says why", async () => {
  await assert.rejects(run("node", listSandboxes, { NAPBOX_BINARY: join(scratch, "absent") }), /check NAPBOX_BINARY/);
  await assert.rejects(run("node", listSandboxes, { NAPBOX_IDLE: "soon" }), /soon[^]*invalid_input/);
});

test("http needs the key, and obeys the policy", async (t) => {
  const url = await serve(t, "--port", "0");
  const napbox = new Napbox({ url, key });
  assert.equal((await napbox.execute({ command: ["echo", "hi"], runtime: "bash" })).stdout, "hi\n");
  await assert.rejects(napbox.create({ runtime: "bash", memory: "64GiB" }), { code: "forbidden" });
  await assert.rejects(new Napbox({ url, key: "wrong" }).sandboxes(), { code: "unauthorized" });
  assert.throws(() => new Napbox({ url: "localhost:3000" }), { code: "invalid_input" });
});

test("the environment names a unix socket", async (t) => {
  const url = await serve(t, "--socket", join(scratch, "socket"));
  assert.equal(await run("node", listSandboxes, { NAPBOX_HOST: url, NAPBOX_KEY: key }), "[]\n");
  await assert.rejects(new Napbox({ url: `${url}-absent` }).sandboxes(), { code: "connection_failed" });
});

test("https checks the certificate", async (t) => {
  const { port } = new URL(await serve(t, "--port", "0"));
  const [certificate, secret] = [join(scratch, "certificate"), join(scratch, "secret")];
  const request = "req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1";
  await run("openssl", [...request.split(" "), "-out", certificate, "-keyout", secret]);
  const proxy = createServer({ cert: readFileSync(certificate), key: readFileSync(secret) }, (client) =>
    pipeline(client, connect(Number(port), "127.0.0.1"), client, () => client.destroy()),
  );
  t.after(() => proxy.close());
  await once(proxy.listen(0, "127.0.0.1"), "listening");
  const url = `https://127.0.0.1:${proxy.address().port}/`;
  await assert.rejects(new Napbox({ url, key }).sandboxes(), /certificate/);
  const env = { NAPBOX_HOST: url, NAPBOX_KEY: key, NODE_EXTRA_CA_CERTS: certificate };
  assert.equal(await run("node", listSandboxes, env), "[]\n");
});

test("a stream with no exit is no success", async (t) => {
  const server = createHttpServer((_, response) => response.end('data: {"type": "start", "id": "1"}\n\n'));
  t.after(() => server.close());
  await once(server.listen(0, "127.0.0.1"), "listening");
  const napbox = new Napbox({ url: `http://127.0.0.1:${server.address().port}`, key });
  t.after(() => napbox.close());
  await assert.rejects(collect(napbox.stream({ code: "true", language: "bash" })), { code: "connection_failed" });
});

test("an unnamed sandbox goes with a crashed client", async (t) => {
  const waits = script("console.log((await new Napbox().create({ runtime: 'bash' })).name); process.stdin.resume()");
  const { child, line } = await start(t, "node", waits);
  const folder = join(process.env.NAPBOX_HOME, "sandboxes", line);
  assert.ok(existsSync(folder));
  child.kill("SIGKILL");
  await eventually(() => !existsSync(folder));
});

test("a return from retirement is reported", async () => {
  const box = await new Napbox().create({ runtime: "bash" });
  await run("docker", ["rm", "-f", (await box.inspect()).containerId]);
  assert.match((await box.touch())[0], /new container/);
});
