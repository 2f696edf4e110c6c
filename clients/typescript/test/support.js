import assert from "node:assert/strict";
import { execFile, execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync, mkdtempSync, readdirSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join, resolve } from "node:path";
import { createInterface } from "node:readline";
import { setTimeout } from "node:timers/promises";
import { promisify } from "node:util";

/** The one that the tarball installed. */
export const BINARY = resolve("node_modules/.bin/napbox");

export const scratch = mkdtempSync(join(tmpdir(), "napbox-test-"));
const home = join(scratch, "home");
for (const name of ["NAPBOX_HOST", "NAPBOX_KEY", "NAPBOX_KEY_FILE", "NAPBOX_BINARY"]) Reflect.deleteProperty(process.env, name);
process.env.NAPBOX_HOME = home;

process.on("exit", () => {
  const tenants = join(home, "tenants");
  for (const folder of [home, ...(existsSync(tenants) ? readdirSync(tenants).map((it) => join(tenants, it)) : [])]) {
    execFileSync(BINARY, ["rm", "--all", "--yes"], { env: { ...process.env, NAPBOX_HOME: folder }, stdio: "ignore" });
  }
  rmSync(scratch, { recursive: true });
});

/** Waits for something that happens in another process. The deadline only keeps a failure from hanging. */
export async function eventually(condition) {
  const deadline = Date.now() + 60_000;
  while (!(await condition())) {
    assert.ok(Date.now() < deadline, "it never happened");
    await setTimeout(20);
  }
}

export const isSleeping = async (box) => (await box.exec("cat /proc/[0-9]*/comm")).stdout.split("\n").includes("sleep");

export async function collect(items) {
  const all = [];
  for await (const item of items) all.push(item);
  return all;
}

export const textOf = async (events) => (await collect(events)).map((event) => event.text ?? "").join("");

export async function run(program, args, env = {}) {
  return (await promisify(execFile)(program, args, { env: { ...process.env, ...env } })).stdout;
}

export const script = (source) => ["--input-type=module", "-e", `import { Napbox } from "napbox"; ${source}`];

/** Starts a program that ends with the test, and waits for its first line. */
export async function start(test, program, args) {
  const child = spawn(program, args, { stdio: ["pipe", "pipe", "inherit"] });
  test.after(() => child.kill("SIGKILL"));
  const [line] = await once(createInterface(child.stdout), "line");
  return { child, line };
}
