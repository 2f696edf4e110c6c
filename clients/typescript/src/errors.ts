/** `connection_failed` is the client's own: the server could not be reached or broke off, and a command may have run. */
export type ErrorCode =
  | "invalid_input"
  | "not_found"
  | "busy"
  | "engine_unavailable"
  | "engine"
  | "image_unavailable"
  | "install_failed"
  | "limits_unavailable"
  | "command_not_found"
  | "command_not_runnable"
  | "not_started"
  | "lost"
  | "unresponsive"
  | "outside_workspace"
  | "too_large"
  | "host_full"
  | "isolation_required"
  | "isolation_unavailable"
  | "unauthorized"
  | "forbidden"
  | "too_many_requests"
  | "io"
  | "connection_failed";

/** A failure of napbox's own. A command that ran and failed is a result, not an error. */
export class NapboxError extends Error {
  override readonly name = "NapboxError";

  constructor(
    readonly code: ErrorCode,
    message: string,
    /** What to do about it. */
    readonly fix?: string,
    options?: ErrorOptions,
  ) {
    super(fix ? `${message}; ${fix}` : message, options);
  }
}

export interface ErrorBody {
  code: ErrorCode;
  message: string;
  fix?: string;
}

export function errorFromAnswer(source: string, answer: string): NapboxError {
  try {
    const { code, message, fix } = JSON.parse(answer) as Partial<ErrorBody>;
    if (code && message) return new NapboxError(code, message, fix);
  } catch {
    // A proxy's page, or a crash.
  }
  return new NapboxError("connection_failed", `${source}: ${answer.slice(0, 200).trim() || "no answer"}`);
}
