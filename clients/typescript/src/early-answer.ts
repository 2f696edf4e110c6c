import type { Socket } from "node:net";

type Done = (error?: NodeJS.ErrnoException | null) => void;

const patient = new WeakSet<Socket>();

/**
 * A server may refuse an upload and hang up while it is being sent. Node.js would drop the socket at the failed
 * write with that answer unread, so this leaves it to the reading side to find the answer or the hang-up.
 */
export function readPastFailedWrites(socket: Socket): void {
  if (patient.has(socket)) return;
  patient.add(socket);
  const forgiving =
    (done: Done): Done =>
    (error) =>
      done(error?.code === "EPIPE" || error?.code === "ECONNRESET" ? null : error);
  const [write, writev] = [socket._write.bind(socket), socket._writev?.bind(socket)];
  socket._write = (chunk, encoding, done) => write(chunk, encoding, forgiving(done));
  if (writev) socket._writev = (chunks, done) => writev(chunks, forgiving(done));
}
