import assert from "node:assert/strict";
import { Buffer } from "node:buffer";
import { test } from "node:test";

import { Napbox, NapboxError } from "napbox";

import { collect, eventually, isSleeping, textOf } from "./support.js";

const napbox = new Napbox();
const box = await napbox.create({ name: "shared", runtime: "bash" });
const sleeps = () => eventually(() => isSleeping(box));
const wakes = () => eventually(async () => !(await isSleeping(box)));

test("code runs with its arguments, input and files", async () => {
  const result = await napbox.execute({
    code: 'echo "$1 $my_name $(cat)"; mv in out_file; exit 3',
    language: "bash",
    args: ["one"],
    env: { my_name: "two" },
    stdin: "três",
    files: { in: new Uint8Array([0, 255]) },
    outputs: ["out_file", "not_there"],
  });
  assert.deepEqual([result.exitCode, result.stdout], [3, "one two três\n"]);
  assert.deepEqual(result.files, { out_file: Buffer.from([0, 255]) });
  assert.deepEqual(Object.keys(result.missing), ["not_there"]);
});

test("limits take units, and a bare number is a TypeError", async () => {
  assert.equal((await box.exec(["sleep", "600"], { timeout: "50ms" })).timedOut, true);
  assert.equal((await box.exec("yes | head -c 5000", { maxOutput: "1KiB" })).stdout.length, 1024);
  for (const name of ["memory", "maxOutput", "timeout", "idle"]) {
    await assert.rejects(napbox.execute({ code: "true", [name]: 512 }), TypeError);
  }
});

test("errors have a code and a fix", async () => {
  await assert.rejects(box.exec(["no-such-program"]), NapboxError);
  await assert.rejects(box.exec("true", { maxOutput: "1GiB" }), { code: "invalid_input", fix: /stream/ });
  await assert.rejects(napbox.execute({ code: "true", misspelt: true }), { message: /misspelt/ });
  await assert.rejects(collect(napbox.sandbox("nowhere").stream("true")), { code: "not_found" });
});

test("a run streams output, then files, then its exit", async () => {
  const code = String.raw`printf '\xff' >&2; echo a > b; exit 2`;
  const [output, files, exit] = await collect(napbox.stream({ code, language: "bash", outputs: ["b"] }));
  assert.deepEqual([output.type, ...output.data], ["stderr", 255]);
  assert.deepEqual([files.files.b.toString(), exit.exitCode], ["a\n", 2]);
  assert.equal((await textOf(box.stream("seq 200000"))).split("\n").length, 200001);
});

test("input is echoed in whole characters", async () => {
  const [stream, euro] = [box.stream(["cat"], { openStdin: true }), Buffer.from("€")];
  const events = stream[Symbol.asyncIterator]();
  await stream.write(euro.subarray(0, 1));
  assert.equal((await events.next()).value.text, "");
  await stream.write(euro.subarray(1));
  await stream.closeStdin();
  assert.equal(await textOf(events), "€");
});

test("a terminal is resized", async () => {
  const stream = box.stream("read line; stty size", { terminal: [24, 80], openStdin: true });
  await stream.resize(30, 100);
  await stream.write("\n");
  assert.match(await textOf(stream), /30 100/);
});

for (const [kind, begin] of Object.entries({
  call: (signal) => box.exec("sleep 600", { signal }),
  stream: (signal) => collect(box.stream("sleep 600", { signal })),
})) {
  test(`aborting a ${kind} kills the command`, async () => {
    const controller = new globalThis.AbortController();
    const rejected = assert.rejects(begin(controller.signal), /enough/);
    await sleeps();
    controller.abort(new Error("enough"));
    await rejected;
    await wakes();
    await assert.rejects(begin(controller.signal), /enough/);
  });
}

test("leaving a loop, or disposing of a stream, kills the command", async () => {
  for await (const event of box.stream("echo ready; sleep 600")) {
    assert.equal(event.text, "ready\n");
    await sleeps();
    break;
  }
  await wakes();
  const stream = box.stream("sleep 600");
  const reading = collect(stream);
  await sleeps();
  await stream[Symbol.asyncDispose]();
  assert.deepEqual(await reading, []);
  await wakes();
});

test("a detached command is listed, read and killed", async () => {
  const command = await box.detach("echo abcdef; exec sleep 600");
  const followed = textOf(command.logs({ follow: true }));
  await sleeps();
  assert.equal(await textOf(box.command(command.id).logs({ offset: 3 })), "def\n");
  assert.equal((await box.commands()).find(({ id }) => id === command.id).state, "running");
  await command.kill(15);
  assert.equal((await command.wait()).exitCode, 143);
  assert.equal(await followed, "abcdef\n");
});
