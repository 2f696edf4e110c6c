/// <reference lib="esnext.disposable" preserve="true" />
export type { Checkpoints } from "./checkpoints.js";
export { Napbox } from "./client.js";
export type { Command, LogOptions } from "./command.js";
export { type ErrorCode, NapboxError } from "./errors.js";
export type { Files, ListOptions, WriteOptions } from "./files.js";
export type * from "./options.js";
export type * from "./results.js";
export type { Sandbox } from "./sandbox.js";
export type { Stream } from "./stream.js";
export type { Duration, Size, Timeout } from "./units.js";
