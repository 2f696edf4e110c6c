import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { mkdirSync, readFileSync, readlinkSync, statSync, symlinkSync, truncateSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";

import { Napbox } from "napbox";

import { run, scratch, script } from "./support.js";

const { files } = await new Napbox().create({ name: "files", runtime: "bash" });

test("files round-trip", async () => {
  const name = "odd & ü+%?#.bin";
  await files.mkdir("tree/empty");
  await files.write(`tree/${name}`, new Uint8Array([0, 255]), { mode: 0o750 });
  await files.symlink(name, "tree/link");
  assert.deepEqual([...(await files.read("tree/link"))], [0, 255]);
  assert.deepEqual((await files.list("tree")).map((it) => it.kind), ["folder", "symlink", "file"]);
  assert.equal((await files.stat("tree/link")).mode, 0o750);
  await files.remove("tree");
  assert.deepEqual(await files.list(), []);
});

test("any path is reached with the user's permissions", async () => {
  await files.write("/tmp/a/b.txt", "temporary");
  await files.rename("/tmp/a/b.txt", "~/kept.txt");
  assert.equal(await files.readText("~/kept.txt"), "temporary");
  assert.deepEqual([await files.exists("/tmp/a/b.txt"), await files.exists("/tmp/a/../a")], [false, true]);
  await assert.rejects(files.read("/etc/shadow"), { code: "permission_denied" });
  await assert.rejects(files.read("/etc"), { code: "is_a_folder" });
  await assert.rejects(new Napbox().sandbox("nowhere").files.exists("a"), { code: "not_found" });
});

test("a folder goes in and comes out whole", async () => {
  const [source, copy] = [join(scratch, "-odd: name"), join(scratch, "folder")];
  mkdirSync(join(source, "src/deep"), { recursive: true });
  writeFileSync(join(source, "src/deep/a.py"), "a", { mode: 0o700 });
  symlinkSync("src", join(source, "link"));
  await files.upload(source, "/tmp/project");
  assert.deepEqual((await files.list("/tmp/project", { glob: "**/*.py" })).map((it) => it.path), ["src/deep/a.py"]);
  assert.equal((await files.list("/tmp/project", { recursive: true })).length, 4);
  await files.download("/tmp/project", copy);
  assert.equal(statSync(join(copy, "src/deep/a.py")).mode & 0o777, 0o700);
  assert.equal(readlinkSync(join(copy, "link")), "src");
  await assert.rejects(files.upload(source, "/etc/project"), { code: "permission_denied" });
});

test("one file keeps its mode, and a private one stays private", async () => {
  const [tool, copy, secret] = [join(scratch, "tool"), join(scratch, "new/folder/tool"), join(scratch, "private")];
  writeFileSync(tool, "", { mode: 0o700 });
  writeFileSync(secret, "", { mode: 0o600 });
  await files.upload(tool, "/tmp/tool");
  await files.download("/tmp/tool", copy);
  await files.download("/etc/passwd", secret);
  assert.deepEqual([statSync(copy).mode & 0o777, statSync(secret).mode & 0o777], [0o700, 0o600]);
});

test("a failed transfer gives the reason and leaves the old file", async () => {
  const local = join(scratch, "old");
  writeFileSync(local, "local");
  await files.write("old", "remote");
  await assert.rejects(files.upload(join(scratch, "absent"), "old"), { code: "ENOENT" });
  await assert.rejects(files.download("absent", local), { code: "not_found" });
  assert.deepEqual([await files.readText("old"), readFileSync(local, "utf8")], ["remote", "local"]);
});

test("a refused upload gives the reason", async () => {
  const large = join(scratch, "refused");
  writeFileSync(large, new Uint8Array(16 << 20));
  await assert.rejects(new Napbox().sandbox("nowhere").files.upload(large, "a"), { code: "not_found" });
  await assert.rejects(files.upload(large, "../outside"), { code: "permission_denied" });
  await assert.rejects(files.write("../outside", readFileSync(large)), { code: "permission_denied" });
});

test("large files stream in flat memory", async () => {
  const [source, copy] = [join(scratch, "source"), join(scratch, "copy")];
  writeFileSync(source, randomBytes(1 << 20));
  truncateSync(source, 400 << 20);
  const transfer = `
    const { files } = new Napbox().sandbox("files");
    await files.upload(process.argv[1], "large");
    await files.download("large", process.argv[2]);
    console.log(process.resourceUsage().maxRSS);`;
  assert.ok(Number(await run("node", [...script(transfer), source, copy])) < 250 << 10);
  assert.equal(await run("cmp", [source, copy]), "");
});
