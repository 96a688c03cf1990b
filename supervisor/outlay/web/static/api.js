// Calls the service. Paths are relative to the page, which may be mounted under a prefix.

import { printable } from "./dom.js";

const STORED_AS = `outlay token for ${location.pathname}`;
const TIMEOUT_MS = 30_000;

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

async function request(path, options) {
  const headers = { ...options.headers, Authorization: `Bearer ${encodeURI(token.get())}` };
  let response, text;
  try {
    response = await fetch(path, { ...options, headers, signal: AbortSignal.timeout(TIMEOUT_MS) });
    text = await response.text();
  } catch {
    throw new ApiError("The service can't be reached.");
  }
  const body = response.headers.get("Content-Type")?.includes("json") ? JSON.parse(text) : null;
  if (response.ok) return body;
  throw new ApiError(body?.error ?? `The service answered ${response.status}.`, response.status);
}
