import assert from "node:assert/strict";
import { join } from "node:path";
import { test } from "node:test";

import { Napbox } from "napbox";

import { scratch } from "./support.js";

const napbox = new Napbox();

test("a named sandbox keeps its files until it is removed", async () => {
  const box = await napbox.create({ name: "named", runtime: "bash", readOnly: true, labels: { my_label: "a" } });
  assert.deepEqual([box.created.outcome, box.created.spec.readOnly], ["created", true]);
  assert.deepEqual((await box.update({ idle: "3m" })).spec.labels, { my_label: "a" });
  await box.exec("echo kept > file");
  await box[Symbol.asyncDispose]();
  const { state, spec } = await box.inspect();
  assert.deepEqual([state, spec.idle, await box.files.readText("file")], ["stopped", "3m", "kept\n"]);
  await box.touch();
  assert.deepEqual((await napbox.sandboxes()).map((it) => it.state), ["running"]);
  await box.remove();
  await box[Symbol.asyncDispose]();
  await assert.rejects(box.inspect(), { code: "not_found" });
});

test("checkpoints travel, and forks are independent", async () => {
  const [box, archive] = [await napbox.create({ runtime: "bash" }), join(scratch, "archive")];
  await box.files.write("state", "saved");
  assert.equal((await box.checkpoint("first")).sandbox, box.name);
  const copy = await box.fork("copy");
  await box[Symbol.asyncDispose]();
  await assert.rejects(box.inspect(), { code: "not_found" });
  assert.equal(await copy.files.readText("state"), "saved");
  await napbox.checkpoints.export("first", archive);
  await napbox.checkpoints.remove("first");
  await napbox.checkpoints.import(archive, { tag: "second" });
  assert.deepEqual((await napbox.checkpoints.list()).map((it) => it.tag), ["second"]);
  const restored = await napbox.create({ from: "second" });
  assert.equal((await restored.exec("cat state")).stdout, "saved");
  await Promise.all([restored.remove(), copy.remove()]);
  await napbox.checkpoints.remove("second");
});

test("capabilities include containers", async () => {
  const container = (await napbox.capabilities()).find((it) => it.isolation === "container");
  assert.deepEqual([container.available, container.hardwareIsolated], [true, false]);
});
