// The page's way to the gateway.

import { memory, parseJson, pause } from "./dom.js";

const RETRY_DELAY = 1000;
const READ_TIMEOUT = 10_000;
/** Long enough to upload a chat with images. */
const WRITE_TIMEOUT = 120_000;

/** The gateway's own words for these are meant for programmers. */
const PLAIN_WORDS = {
  invalid_api_key: "This gateway needs an API key that it knows.",
  model_not_found: "No worker serves this model now.",
  reply_not_found: "This reply has expired, and the rest of it is gone.",
};

export const access = { key: memory.get("key", "") };

export class ApiError extends Error {
  constructor(status, { code, message = "The gateway cannot be reached." } = {}) {
    super(PLAIN_WORDS[code] ?? message);
    this.status = status;
    this.code = code;
  }

  /** The gateway or its queue is away, and may come back. An error without a code is a proxy's, or the network's. */
  get isOutage() {
    return this.code ? this.code === "queue_unavailable" : [0, 502, 503, 504].includes(this.status);
  }
}

/** Relative to the page, so that it works under a proxy's prefix too. */
const locate = (path) => new URL(`.${path}`, location.href);

/** The JSON that a route answers with. Throws an `ApiError`. */
export async function call(method, path, { body, headers = {}, key = access.key } = {}) {
  let response, answer;
  try {
    response = await fetch(locate(path), {
      method,
      body: body && JSON.stringify(body),
      signal: AbortSignal.timeout(body ? WRITE_TIMEOUT : READ_TIMEOUT),
      headers: {
        ...(body && { "Content-Type": "application/json" }),
        ...(key && { Authorization: `Bearer ${key}` }),
        ...headers,
      },
    });
    answer = await response.json();
  } catch {
    if (response?.status === 413) throw new ApiError(413, { message: "This chat is too large for the gateway." });
    throw new ApiError(response && !response.ok ? response.status : 0);
  }
  if (!response.ok) throw new ApiError(response.status, answer.error);
  return answer;
}

/** Repeats a call for as long as an outage lasts. Use it only for calls that are safe to repeat. */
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

/** How a reply stands. The token in its `events_url` is enough for this, whatever the page's key is by now. */
export function fetchReply(reply) {
  return call("GET", `/v1/replies/${reply.id}${locate(reply.events_url).search}`);
}

/**
 * Gives `onEvent` each of a reply's events after the cursor `after`, once and with its own cursor, and returns the
 * final one. `onConnection` is told whether the stream is up.
 */
export async function follow(reply, { after, onEvent, onConnection, signal }) {
  for (;;) {
    signal.throwIfAborted();
    const url = locate(reply.events_url);
    if (after) url.searchParams.set("after", after);
    const final = await new Promise((resolve) => {
      const source = new EventSource(url);
      const end = (result) => {
        source.close();
        resolve(result);
      };
      signal.addEventListener("abort", () => end(null));
      source.onopen = () => onConnection(true);
      // An EventSource would reconnect by itself, but gives up for good at a proxy's 502.
      source.onerror = () => end(null);
      source.onmessage = (message) => {
        const event = parseJson(message.data);
        after = message.lastEventId || after;
        if (event.type === "generated_text" || event.error) end(event);
        else onEvent(event, after);
      };
    });
    if (final) return final;
    onConnection(false);
    await pause(RETRY_DELAY);
    // An EventSource does not say why it failed, so ask. This throws if the reply is gone.
    await persistently(() => fetchReply(reply), signal);
  }
}
