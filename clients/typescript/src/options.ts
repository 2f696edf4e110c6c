import type { Duration, Size, Timeout } from "./units.js";

export type Runtime = "python" | "node" | "bun" | "deno" | "bash" | "node-python" | "media" | "browser";
export type Language = "python" | "node" | "bun" | "deno" | "bash";
export type Network = "none" | "filtered" | "open";
export type Isolation = "container" | "gvisor" | "microvm";
export type User = "sandbox" | "root";

/** A line for `sh -c`, or a program and its arguments. */
export type CommandLine = string | readonly string[];

export interface ClientOptions {
  /** `http://`, `https://` or `unix://`. By default NAPBOX_HOST, and without that a private server. */
  url?: string;
  /** By default NAPBOX_KEY. */
  key?: string;
}

export interface Abortable {
  /** Aborting rejects with the signal's reason, and kills the command unless it is detached. */
  signal?: AbortSignal;
}

/** These mean what the command line's flags do. */
export interface SandboxOptions {
  runtime?: Runtime;
  image?: string;
  memory?: Size;
  cpus?: number;
  pids?: number;
  shm?: Size;
  disk?: Size;
  idle?: Timeout;
  lifetime?: Timeout;
  grace?: Duration;
  noSelfStop?: boolean;
  network?: Network;
  allow?: readonly string[];
  deny?: readonly string[];
  readOnly?: boolean;
  user?: User;
  workspace?: string;
  mounts?: readonly string[];
  env?: Record<string, string>;
  unsetEnv?: readonly string[];
  clear?: readonly ("mount" | "allow" | "deny" | "install" | "env" | "label")[];
  labels?: Record<string, string>;
  install?: readonly string[];
  isolation?: Isolation;
  requireIsolation?: boolean;
  ociRuntime?: string;
}

export interface UpdateOptions extends SandboxOptions, Abortable {
  /** Stop what runs, if a new container is needed. */
  force?: boolean;
}

export interface CreateOptions extends UpdateOptions {
  /** With none, the sandbox is temporary: disposing of it removes it. */
  name?: string;
  /** The tag of a checkpoint to start from. */
  from?: string;
  /** Delete any sandbox of that name first, workspace and all. */
  replace?: boolean;
}

export interface ExecOptions extends Abortable {
  env?: Record<string, string>;
  /** Variables whose values show as `***` and are stored nowhere. */
  secrets?: Record<string, string>;
  cwd?: string;
  timeout?: Timeout;
  stdin?: string | Uint8Array;
  /** For a stream: keep standard input open for `write`. */
  openStdin?: boolean;
  terminal?: readonly [rows: number, columns: number];
  /** How much of each stream to collect: 1 MiB by default, 16 MiB at most. */
  maxOutput?: Size;
}

interface RunManner extends SandboxOptions, ExecOptions {
  language?: Language;
  filename?: string;
  args?: readonly string[];
  /** Run in this named sandbox, creating it if need be. */
  sandbox?: string;
  /** Run in the session of the runtime. */
  persistent?: boolean;
  /** Take a new container, never a warm one. */
  fresh?: boolean;
  /** Written to the workspace first. */
  files?: Record<string, string | Uint8Array>;
  /** Files or folders to read afterwards. */
  outputs?: readonly string[];
}

/** One run, of code or else of a command. Its `env` is for that run alone. */
export type RunOptions = RunManner & ({ code: string; command?: never } | { command: CommandLine; code?: never });
