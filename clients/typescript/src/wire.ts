/** Options as the server's JSON, and its JSON as results. */
import type { CommandLine, ExecOptions, RunOptions } from "./options.js";
import { DURATION_OPTIONS, SIZE_OPTIONS } from "./schema.js";

/** Their keys are the user's own, and keep their spelling. */
const MAPS = new Set(["env", "labels", "missing"]);

const base64 = (data: string | Uint8Array): string => Buffer.from(data).toString("base64");

const SIZES = [...SIZE_OPTIONS, "maxOutput"];
const DURATIONS = [...DURATION_OPTIONS, "timeout"];

/** Refuses a bare number from callers that no compiler has checked. */
function checkUnit(name: string, value: unknown): void {
  const example = SIZES.includes(name) ? "512MiB" : DURATIONS.includes(name) ? "30s" : undefined;
  if (example && typeof value !== "string") {
    throw new TypeError(`${name} needs a unit: write "${example}", not ${String(value)}`);
  }
}

/** Unknown names go through, so that the server refuses a misspelt one. */
export function toWire(options: object): Record<string, unknown> {
  const body: Record<string, unknown> = {};
  for (const [name, value] of Object.entries(options)) {
    if (value === undefined) continue;
    checkUnit(name, value);
    body[name.replace(/[A-Z]/g, (letter) => `_${letter.toLowerCase()}`)] = value;
  }
  return body;
}

export function fromWire(value: unknown): unknown {
  if (Array.isArray(value)) return value.map(fromWire);
  if (value === null || typeof value !== "object") return value;
  const fields = Object.entries(value).map(([name, field]: [string, unknown]) => [
    name.replace(/_([a-z])/g, (_, letter: string) => letter.toUpperCase()),
    name === "files" ? decodeFiles(field as Record<string, string>) : MAPS.has(name) ? field : fromWire(field),
  ]);
  return Object.fromEntries(fields);
}

function decodeFiles(files: Record<string, string>): Record<string, Uint8Array> {
  return Object.fromEntries(Object.entries(files).map(([path, data]) => [path, Buffer.from(data, "base64")]));
}

export function execBody(command: CommandLine | undefined, { stdin, ...rest }: ExecOptions): object {
  const stdinBase64 = stdin === undefined ? undefined : base64(stdin);
  return toWire({ ...rest, signal: undefined, command, stdinBase64, encoding: "base64" });
}

export function runBody(run: RunOptions): object {
  const { command, env, secrets, cwd, timeout, stdin, openStdin, terminal, maxOutput, ...rest } = run;
  const { code, language, filename, args, sandbox, persistent, fresh, files = {}, outputs, ...options } = rest;
  return {
    ...{ code, language, filename, args, sandbox, persistent, fresh, outputs },
    exec: execBody(command, { env, secrets, cwd, timeout, stdin, openStdin, terminal, maxOutput }),
    options: toWire({ ...options, signal: undefined }),
    files: Object.entries(files).map(([path, data]) => ({ path, base64: base64(data) })),
  };
}
