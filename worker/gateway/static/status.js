// Puts how a reply stands into words. No DOM.

const ENDINGS = { cancelled: "Stopped", length: "Cut off at the token limit" };

/**
 * The status line of an open reply.
 *
 * `last` is its latest event. `standing` is what the gateway has said of it since that event, if anything.
 */
export function openStatus({ isCreated, isStopping, isOffline, last, standing }) {
  if (isStopping) return isOffline ? "Stopping, once the gateway is back…" : "Stopping…";
  if (isOffline) return "Reconnecting…";
  if (!isCreated) return "Sending…";
  if (standing?.status === "waiting") return `Waiting for a worker${placeInQueue(standing.position)}…`;
  if (isPaused(last, standing)) return "Paused until you decide";
  if (!last) return standing?.status === "running" ? "Reading your message…" : "Waiting for a worker…";
  if (last.type === "reasoning") return "Thinking…";
  if (last.type === "token") return "Writing…";
  if (last.type === "progress" && !last.call_id && last.text) return last.text;
  return last.type === "tool_call" || last.type === "progress" ? "Running a tool…" : "Working…";
}

/** A decision is no event until a worker has taken the reply up again, so the gateway's word comes first. */
export function isPaused(last, standing) {
  return (standing?.status ?? last?.type) === "paused";
}

function placeInQueue(ahead) {
  if (typeof ahead !== "number") return "";
  return ahead ? `, behind ${count(ahead, "other")}` : ", first in the queue";
}

/** The status line of a reply that has ended. */
export function finalStatus({ usage, finish_reason, dropped_messages, dropped_options }) {
  const facts = [
    usage?.completion_tokens && count(usage.completion_tokens, "token"),
    ENDINGS[finish_reason],
    dropped_messages && `${count(dropped_messages, "earlier message")} did not fit`,
    dropped_options?.length && `Ignored: ${dropped_options.join(", ")}`,
  ];
  return facts.filter(Boolean).join(" · ");
}

function count(number, noun) {
  return `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
}
