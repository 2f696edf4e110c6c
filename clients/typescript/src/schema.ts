/** The server's types. scripts/generate-clients writes this file from its OpenAPI document. */
import type { Duration, Size, Timeout } from "./units.js";

export type Runtime = "python" | "node" | "bun" | "deno" | "bash" | "node-python" | "media" | "browser";
export type Language = "python" | "node" | "bun" | "deno" | "bash";
export type Network = "none" | "filtered" | "open";
export type Isolation = "container" | "gvisor" | "microvm";
export type User = "sandbox" | "root";
export type ErrorKind = "invalid_input" | "not_found" | "busy" | "engine_unavailable" | "engine" | "image_unavailable" | "install_failed" | "limits_unavailable" | "command_not_found" | "command_not_runnable" | "not_started" | "lost" | "unresponsive" | "outside_workspace" | "permission_denied" | "is_a_folder" | "too_large" | "host_full" | "isolation_required" | "isolation_unavailable" | "unauthorized" | "forbidden" | "too_many_requests" | "io";
export const SIZE_OPTIONS = ["disk", "memory", "shm"];
export const DURATION_OPTIONS = ["grace", "idle", "lifetime"];

/** The options of a sandbox. What is left out means no change to `update`. To `create` it means the default, but for the deadlines, variables and labels of a sandbox that exists, which stay. */
export interface SandboxOptions {
  /** A host that a filtered network may reach: a name, *.suffix or an address, with an optional :port */
  allow?: readonly string[];
  /** Empty a list first: mount, allow, deny, install, env or label */
  clear?: readonly ("mount" | "allow" | "deny" | "install" | "env" | "label")[];
  /** CPUs, whole or not (default 1) */
  cpus?: number;
  /** A host that it may not reach, whatever is allowed */
  deny?: readonly string[];
  /** A limit on all that it writes or is sent, but for :rw mounts (default 10g) */
  disk?: Size;
  /** A variable for every command */
  env?: Record<string, string>;
  /** Time between TERM and KILL at a stop (default 10s) */
  grace?: Duration;
  /** Stop when nothing has run for this long, or off. An open shell or a background process counts as running (default 5m) */
  idle?: Timeout;
  /** Any other image */
  image?: string;
  /** A package to have installed; a prefix of pip:, npm: or system: picks the manager */
  install?: readonly string[];
  /** One of container (the default), gvisor or microvm */
  isolation?: Isolation;
  /** A label of your own, by which to select sandboxes */
  labels?: Record<string, string>;
  /** Stop this long after creation once nothing runs, and one idle timeout later whatever runs; or off (default 1h) */
  lifetime?: Timeout;
  /** Memory, with no swap (default 512m) */
  memory?: Size;
  /** A host path to show inside, read-only unless it ends in :rw */
  mounts?: readonly string[];
  /** One of none (the default), filtered or open */
  network?: Network;
  /** Leave the deadlines to `napbox sweep` */
  noSelfStop?: boolean;
  /** Another OCI runtime of the engine's, for which napbox claims nothing */
  ociRuntime?: string;
  /** Processes and threads (default 512) */
  pids?: number;
  /** Make the root filesystem read-only */
  readOnly?: boolean;
  /** Fail unless the sandbox has hardware isolation */
  requireIsolation?: boolean;
  /** One of python, node, bun, deno, bash, node-python (the default), media or browser */
  runtime?: Runtime;
  /** The size of /dev/shm (default 64m) */
  shm?: Size;
  /** A variable to remove, where the others are kept */
  unsetEnv?: readonly string[];
  /** Who commands run as: sandbox (the default), or root with no capability */
  user?: User;
  /** A folder of your own to use as the workspace; it is never deleted */
  workspace?: string;
}

/** All that defines a sandbox. `Options` says what each field means. */
export interface Spec {
  /** One of napbox's own images. */
  runtime?: Runtime;
  /** Any image, by reference. */
  image?: string;
  allow: string[];
  cpus: number;
  deny: string[];
  disk: Size;
  /** Whether a microVM runs under software emulation, which is no hardware isolation. */
  emulated: boolean;
  env: Record<string, string>;
  grace: Duration;
  idle: Timeout;
  isolation: Isolation;
  labels: Record<string, string>;
  lifetime: Timeout;
  memory: Size;
  mounts: string[];
  network: Network;
  ociRuntime: string | null;
  packages: string[];
  pids: number;
  readOnly: boolean;
  selfStop: boolean;
  shm: Size;
  user: User;
  workspace: string | null;
}

/** How a command ended. */
export interface Exit {
  /** Whether it was cancelled. */
  cancelled: boolean;
  /** What the sandbox cut it short for. */
  cutOff: "lifetime" | "stop" | "disk" | null;
  /** How long it ran. */
  durationMs: number;
  /** Its status as a shell gives it: 128 plus the number of a signal that killed it, and 124 for a timeout. It is never 0 for a command that was cut short. */
  exitCode: number;
  /** Whether the kernel killed it, or a process of its tree, for lack of memory. */
  oomKilled: boolean;
  /** Whether a process that it left running can still write to its output. What that writes later is not included. */
  outputOpen: boolean;
  /** The signal that killed it. */
  signal: number | null;
  /** Whether its timeout killed it. */
  timedOut: boolean;
}

/** How a command or a run ended, and what it printed. Only a run has files. */
export interface Result extends Exit {
  /** Its standard error, likewise. */
  stderr: string;
  /** Its standard output. Of one that is over the cap there are both ends, and a line that marks the gap. */
  stdout: string;
  /** Whether any output is missing. */
  truncated: boolean;
  /** The contents of the fetched files, by path. In JSON they are base64. */
  files: Record<string, Uint8Array>;
  /** The outputs that could not be had, each with the reason. */
  missing: Record<string, string>;
  warnings: string[];
}

/** A sandbox at one moment. Times are in RFC 3339. */
export interface SandboxInfo {
  /** The engine's id of its container. */
  containerId: string | null;
  /** When its container was made. */
  createdAt: string | null;
  /** Bytes of disk in use, when they were last measured. */
  diskUsed: number | null;
  /** When it stops whatever runs. */
  hardDeadline: string | null;
  /** When it stops if nothing more runs. There is none while something does. */
  idleDeadline: string | null;
  /** When its lifetime ends. */
  lifetimeDeadline: string | null;
  /** Whether the spec's memory, CPU and pids limits are in force. */
  limitsEnforced: boolean;
  /** Bytes of memory in use. */
  memoryUsed: number | null;
  /** Its name. */
  name: string;
  /** What kept napbox from knowing more. */
  problem: string | null;
  /** What runs in it. */
  running: string[];
  /** Its spec. */
  spec: Spec;
  /** Its state. */
  state: "running" | "stopped" | "retired";
  /** Why it is not running: `idle`, `lifetime`, `requested`, `oom` or `crashed`. */
  stopReason: string | null;
  /** Its workspace on the host. */
  workspace: string;
}

/** A sandbox, with what it took to get it. */
export interface Converged extends SandboxInfo {
  outcome: "created" | "reused" | "restarted" | "adjusted" | "rebuilt";
  reasons: string[];
  /** Left out when there are none. */
  warnings?: string[];
}

/** One line of `napbox ps`. */
export interface CommandInfo {
  /** The start of its command line. */
  command: string;
  /** How it ended, if it has and that was recorded. */
  exit: Exit | null;
  /** Its id. */
  id: string;
  /** When it started, in RFC 3339. */
  startedAt: string;
  /** Its state. */
  state: "running" | "background" | "exited" | "lost";
}

/** A name in a sandbox. */
export interface Entry {
  /** What it is. */
  kind: "file" | "folder" | "symlink" | "other";
  /** Its permission bits. */
  mode: number;
  /** When it last changed, in milliseconds since the Unix epoch. */
  modifiedMs: number;
  /** Its last component. */
  name: string;
  /** Its path below the folder that was listed. Outside a listing it is the name. */
  path: string;
  /** Its length in bytes. */
  size: number;
  /** A symlink's target. */
  target: string | null;
}

/** A saved sandbox. */
export interface Checkpoint {
  /** When, in RFC 3339. */
  createdAt: string;
  /** Why it cannot be used; the other fields then say nothing. Left out if it can. */
  problem?: string;
  /** The sandbox that it was taken of. */
  sandbox: string;
  /** The spec that a sandbox made from it starts with. */
  spec: Spec;
  /** Its tag. */
  tag: string;
}

/** What one isolation level offers on this host. */
export interface Capability {
  /** Whether a sandbox can have it. */
  available: boolean;
  /** Whether its sandboxes can be checkpointed. */
  checkpoint: boolean;
  /** Whether a checkpoint ends the running processes. */
  checkpointRestartsWorkload: boolean;
  /** Whether the CPU keeps the sandbox from the host: true only for a microVM under KVM that has been seen to boot. */
  hardwareIsolated: boolean;
  /** The level. */
  isolation: Isolation;
  /** Why not. */
  reason: string | null;
}
