import { memory, pause } from "./dom.js";

const RETRY_DELAY = 1000;
const REQUEST_TIMEOUT = 15000;

export const access = { key: memory.get("key", "") };

export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }

  /** The gateway or its queue is away, and may come back. */
  get isOutage() {
    return [0, 502, 503, 504].includes(this.status);
  }
}

/** Relative to the page, so that it works under a proxy's prefix too. */
const locate = (path) => new URL(`.${path}`, location.href);

export async function call(method, path, { body, headers = {} } = {}) {
  let response, answer;
  try {
    response = await fetch(locate(path), {
      method,
      body: body && JSON.stringify(body),
      signal: AbortSignal.timeout(REQUEST_TIMEOUT),
      headers: {
        ...(body && { "Content-Type": "application/json" }),
        ...(access.key && { Authorization: `Bearer ${access.key}` }),
        ...headers,
      },
    });
    answer = await response.json();
  } catch {
    throw new ApiError(response && !response.ok ? response.status : 0, "The gateway cannot be reached.");
  }
  if (!response.ok) throw new ApiError(response.status, answer.error?.message ?? "The request failed.");
  return answer;
}

/** For calls that are safe to repeat. */
export async function persistently(attempt, signal) {
  for (;;) {
    signal?.throwIfAborted();
    try {
      return await attempt();
    } catch (error) {
      if (!error.isOutage) throw error;
    }
    await pause(RETRY_DELAY);
  }
}

/** Gives each of a reply's events to `onEvent` once, and returns the final one. */
export async function follow(reply, onEvent, signal) {
  const url = locate(reply.events_url);
  for (;;) {
    const final = await new Promise((resolve) => {
      const source = new EventSource(url);
      const end = (result) => {
        source.close();
        resolve(result);
      };
      signal.addEventListener("abort", () => end(null));
      // An EventSource would reconnect by itself, but gives up for good at a proxy's 502.
      source.onerror = () => end(null);
      source.onmessage = (message) => {
        const event = JSON.parse(message.data);
        if (message.lastEventId) url.searchParams.set("after", message.lastEventId);
        if (event.type === "generated_text" || event.error) end(event);
        else onEvent(event);
      };
    });
    if (final) return final;
    await pause(RETRY_DELAY);
    // It does not say why it failed, so ask. This throws if the reply is gone.
    await persistently(() => call("GET", `/v1/replies/${reply.id}${url.search}`), signal);
  }
}
