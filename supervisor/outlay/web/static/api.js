// Calls the service. Paths are relative to the page, which may be mounted under a prefix.

import { printable } from "./dom.js";

const STORED_AS = `outlay token for ${location.pathname}`;
const TIMEOUT_MS = 30_000;
/** A large body gets longer: enough for a link of 400 kbit/s. */
const BYTES_PER_MS = 50;

export const token = {
  get: () => sessionStorage.getItem(STORED_AS),
  set: (value) => sessionStorage.setItem(STORED_AS, value.trim()),
  forget: () => sessionStorage.removeItem(STORED_AS),
};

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

export function post(path, body, headers) {
  const json = { "Content-Type": "application/json", ...headers };
  return request(path, { method: "POST", body: JSON.stringify(body), headers: json });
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

async function request(path, options) {
  const patience = TIMEOUT_MS + Math.ceil((options.body?.length ?? 0) / BYTES_PER_MS);
  const signal = AbortSignal.timeout(patience);
  let response, text;
  try {
    response = await fetch(path, { ...options, headers: signed(options.headers), signal });
    text = await response.text();
  } catch {
    throw new ApiError("The service can't be reached.");
  }
  const body = response.headers.get("Content-Type")?.includes("json") ? JSON.parse(text) : null;
  if (response.ok) return body;
  throw new ApiError(body?.error ?? `The service answered ${response.status}.`, response.status);
}
