// Keeps the end of the chat in view as it grows, until the reader scrolls up by any amount.

import { byId } from "./dom.js";

/** Scroll positions are rounded, so the end is never exact. */
const SLACK = 2;

const scroller = byId("scroller");
let isFollowing = true;
let lastTop = 0;

export function followTheEnd() {
  setFollowing(true);
  scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
}

function setFollowing(value) {
  isFollowing = value;
  byId("to-end").hidden = value;
}

function noteScrolling() {
  const top = scroller.scrollTop;
  const isAtEnd = scroller.scrollHeight - top - scroller.clientHeight < SLACK;
  // At the end, a move up is only the content getting shorter.
  if (top < lastTop && !isAtEnd) setFollowing(false);
  else if (isAtEnd && (top > lastTop || top === 0)) setFollowing(true);
  lastTop = top;
}

scroller.addEventListener("scroll", noteScrolling);
// A smooth scroll starts too gently to show before the next token would pull it back.
scroller.addEventListener("wheel", ({ deltaY }) => deltaY < 0 && scroller.scrollTop > 0 && setFollowing(false), {
  passive: true,
});
byId("to-end").onclick = followTheEnd;

const sizes = new ResizeObserver(() => {
  noteScrolling();
  if (isFollowing) followTheEnd();
});
sizes.observe(scroller);
sizes.observe(byId("turns"));
