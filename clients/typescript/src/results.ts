import type { Isolation, Network, Runtime, User } from "./options.js";
import type { Duration, Size, Timeout } from "./units.js";

/** How a command ended. */
export interface Exit {
  /** As a shell gives it, and 124 for a timeout. */
  exitCode: number;
  signal: number | null;
  timedOut: boolean;
  cancelled: boolean;
  oomKilled: boolean;
  cutOff: "lifetime" | "stop" | "disk" | null;
  durationMs: number;
  /** Whether a process that it left running can still write to its output. */
  outputOpen: boolean;
}

/** A run's `outputs`, and why any is missing. */
export interface OutputFiles {
  files: Record<string, Uint8Array>;
  missing: Record<string, string>;
}

export interface Result extends Exit, OutputFiles {
  stdout: string;
  stderr: string;
  truncated: boolean;
  warnings: string[];
}

/** In output, `data` is byte for byte, `text` has whole characters, and `offset` is where logs would resume. */
export type StreamEvent =
  | { type: "stdout" | "stderr"; data: Uint8Array; text: string; offset: number }
  | { type: "gap"; missed: number; offset: number }
  | { type: "warning"; message: string }
  | ({ type: "files" } & OutputFiles)
  | ({ type: "exit" } & Exit);

/** All that defines a sandbox. */
export interface Spec {
  runtime?: Runtime;
  image?: string;
  memory: Size;
  cpus: number;
  pids: number;
  shm: Size;
  disk: Size;
  packages: string[];
  idle: Timeout;
  lifetime: Timeout;
  grace: Duration;
  env: Record<string, string>;
  labels: Record<string, string>;
  network: Network;
  allow: string[];
  deny: string[];
  readOnly: boolean;
  user: User;
  mounts: string[];
  workspace: string | null;
  selfStop: boolean;
  isolation: Isolation;
  ociRuntime: string | null;
  emulated: boolean;
}

/** A sandbox at one moment. Times are in RFC 3339. */
export interface SandboxInfo {
  name: string;
  state: "running" | "stopped" | "retired";
  workspace: string;
  spec: Spec;
  limitsEnforced: boolean;
  running: string[];
  containerId: string | null;
  stopReason: string | null;
  createdAt: string | null;
  idleDeadline: string | null;
  lifetimeDeadline: string | null;
  hardDeadline: string | null;
  memoryUsed: number | null;
  diskUsed: number | null;
  problem: string | null;
}

/** A sandbox, with what it took to get it. */
export interface Converged extends SandboxInfo {
  outcome: "created" | "reused" | "restarted" | "adjusted" | "rebuilt";
  reasons: string[];
  warnings?: string[];
}

export interface CommandInfo {
  id: string;
  command: string;
  startedAt: string;
  state: "running" | "background" | "exited" | "lost";
  exit?: Exit | null;
}

export interface Entry {
  name: string;
  kind: "file" | "folder" | "symlink" | "other";
  size: number;
  mode: number;
  modifiedMs: number;
  target?: string | null;
}

export interface Checkpoint {
  tag: string;
  sandbox: string;
  createdAt: string;
  spec: Spec;
  /** Why it cannot be used, if so. */
  problem?: string;
}

/** What one isolation level offers on the server's host. */
export interface Capability {
  isolation: Isolation;
  available: boolean;
  hardwareIsolated: boolean;
  checkpoint: boolean;
  checkpointRestartsWorkload: boolean;
  reason?: string | null;
}
