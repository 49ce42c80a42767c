// The box in which the user writes: the draft and its images, Send and Stop, and Retry.

import * as chat from "./chat.js";
import { beforeLeaving, button, byId, element, isRepeat, memory, onAction, picture, say } from "./dom.js";
import { readImage } from "./images.js";
import { requestOptions } from "./options.js";

const box = byId("text");
let images = [];
/** Images that are still being read. Sending waits for them. */
let attaching = Promise.resolve();

export function setDraft(draft) {
  box.value = draft.text;
  showImages(draft.images.filter(({ data }) => data));
}

/** On a touch screen, focus would bring up the keyboard over the answer. A click without a count is the keyboard's. */
export function focusTheBox(click) {
  if (!click.detail || !matchMedia("(pointer: coarse)").matches) box.focus();
}

function showImages(attached) {
  images = attached;
  const thumbnails = images.map((image) => {
    const remove = Object.assign(button("×", "detach"), { ariaLabel: `Remove ${image.name}` });
    return element("div", "attachment", picture(image), remove);
  });
  byId("attachments").replaceChildren(...thumbnails);
}

function attach(files) {
  say(byId("file-problem"), "");
  for (const file of files) {
    attaching = attaching
      .then(() => readImage(file))
      .then((image) => showImages([...images, image]))
      .catch(() => say(byId("file-problem"), `${file.name} is not an image that this browser can read.`));
  }
}

/** Returns whether the question was asked. */
function ask({ text, images }) {
  if (chat.isBusy() || !(text.trim() || images.length)) return false;
  const options = requestOptions();
  if (options) chat.ask({ text: text.toWellFormed(), images, ...options });
  return Boolean(options);
}

async function sendDraft() {
  await attaching;
  if (!ask({ text: box.value, images })) return;
  setDraft({ text: "", images: [] });
  say(byId("file-problem"), "");
}

export function start() {
  setDraft(memory.get("draft", { text: "", images: [] }));
  beforeLeaving(() => memory.set("draft", { text: box.value, images }));

  box.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    // An Enter that is still held has just pressed Stop.
    if (!event.repeat) sendDraft();
  };
  byId("send").onclick = (click) => {
    focusTheBox(click);
    if (isRepeat(click)) return;
    if (chat.isBusy()) chat.stop();
    else sendDraft();
  };
  onAction(byId("suggestions"), "suggest", (pressed, click) => {
    ask({ text: pressed.textContent, images: [] });
    focusTheBox(click);
  });
  onAction(byId("turns"), "retry", (pressed, click) => {
    const failed = chat.lastRecord();
    if (ask(failed) && box.value === failed.text) setDraft({ text: "", images: [] });
    focusTheBox(click);
  });
  chat.changes.addEventListener("change", () => say(byId("send"), chat.isBusy() ? "Stop" : "Send"));
  chat.changes.addEventListener("failure", ({ detail }) => {
    if (!box.value && !images.length) setDraft(detail);
  });

  byId("attach").onclick = () => byId("file").click();
  byId("file").onchange = () => {
    attach(byId("file").files);
    byId("file").value = "";
  };
  onAction(byId("attachments"), "detach", (pressed, click) => {
    showImages(images.toSpliced([...byId("attachments").children].indexOf(pressed.parentNode), 1));
    focusTheBox(click);
  });
  box.onpaste = (event) => {
    const { files, types } = event.clipboardData;
    // Office programs put a picture of the copied text beside the text.
    if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
    event.preventDefault();
    attach(files);
  };
  const hasFiles = (event) => event.dataTransfer.types.includes("Files");
  document.ondragover = (event) => !hasFiles(event);
  document.ondrop = (event) => {
    attach(event.dataTransfer.files);
    return !hasFiles(event);
  };
}
