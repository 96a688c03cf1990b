// Calls the service. Paths are relative to the page, which may be mounted under a prefix.

import { printable } from "./dom.js";
import { token } from "./token.js";

const TIMEOUT_MS = 30_000;
/** A large body gets longer: enough for a link of 400 kbit/s. */
const BYTES_PER_MS = 50;
const DOWNLOAD_MS = 600_000;

export class ApiError extends Error {
  /** `status` is undefined if the service gave no answer. */
  constructor(message, status) {
    super(printable(message));
    this.status = status;
  }
}

export function get(path) {
  return request(path, { cache: "no-store" });
}

export function getText(path) {
  return request(path, { cache: "no-store" }, (response) => response.text());
}

export function post(path, body, headers) {
  const json = { "Content-Type": "application/json", ...headers };
  return request(path, { method: "POST", body: JSON.stringify(body), headers: json });
}

/** Saves what is at `path` as a file. A plain link would need the token in its address. */
export async function download(path, name) {
  const options = { cache: "no-store", signal: AbortSignal.timeout(DOWNLOAD_MS) };
  const content = await request(path, options, (response) => response.blob());
  // A blob has this page's origin, so one of a type that a browser runs could read the token.
  const href = URL.createObjectURL(new Blob([content], { type: "application/octet-stream" }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), TIMEOUT_MS);
}

/** The data of each server-sent event. It ends quietly if it fails: polling reports the trouble. */
export async function* streamed(path, after, signal) {
  try {
    const response = await fetch(path, { headers: signed({ "Last-Event-ID": after }), signal });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let unfinished = "";
    for (let chunk; !(chunk = await reader.read()).done; ) {
      const lines = (unfinished + chunk.value).split("\n");
      unfinished = lines.pop();
      for (const line of lines) if (line.startsWith("data: ")) yield JSON.parse(line.slice(6));
    }
  } catch (error) {
    if (error instanceof SyntaxError) throw error;
  }
}

function signed(headers) {
  return { ...headers, Authorization: `Bearer ${encodeURI(token.get())}` };
}

async function request(path, options, read = (response) => response.json()) {
  const patience = TIMEOUT_MS + Math.ceil((options.body?.length ?? 0) / BYTES_PER_MS);
  const signal = AbortSignal.timeout(patience);
  let response;
  try {
    response = await fetch(path, { signal, ...options, headers: signed(options.headers) });
    if (response.ok) return await read(response);
  } catch {
    const unanswered = "The service gave no answer. Try again.";
    throw new ApiError(options.body ? unanswered : "The service can't be reached.");
  }
  const body = await response.json().catch(() => null);
  throw new ApiError(body?.error ?? `The service answered ${response.status}.`, response.status);
}
