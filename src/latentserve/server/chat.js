// Text from the model or the user reaches the page as text nodes only, never as markup.
"use strict";

const byId = (id) => document.getElementById(id);
// The log shows exactly these, and the model is sent exactly these. Each is { question, reasoning, content, speed, note }.
let turns = [];
let running = null; // the AbortController of the reply that is being written
let broken = null; // the last turn, if an error cut its reply

// The tab's storage outlasts a reload. If it is full or forbidden, the page works without it.
function remember(name, value) {
  try {
    sessionStorage.removeItem(name); // or a value that does not fit would leave an older one
    sessionStorage.setItem(name, JSON.stringify(value));
  } catch {}
}

function recall(name) {
  try {
    return JSON.parse(sessionStorage.getItem(name));
  } catch {}
}

function save() {
  remember("turns", turns);
  remember("draft", byId("input").value);
}

// The server

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  const key = byId("key").value.trim();
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`; // as bytes
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Error("The server cannot be reached. Check that it is running.");
  });
  if (key === byId("key").value.trim() && (response.ok || response.status === 401)) showAccess(key, response.ok);
  if (response.ok) return response;
  if (response.status === 401) throw new Error("Not sent: the API key was missing or wrong.");
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered ${response.status}.`);
}

function showAccess(key, granted) {
  if (granted && document.activeElement === byId("key")) byId("input").focus();
  byId("access").hidden = granted;
  byId("key").setAttribute("aria-invalid", Boolean(key) && !granted);
  byId("key-note").textContent = key ? "This key is wrong." : "Enter the server's API key.";
  remember("key", granted ? key : "");
}

async function showModel() {
  try {
    byId("model").textContent = (await (await call("v1/models")).json()).data[0].id;
  } catch {} // a message that is sent meets the same failure, and shows it
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const next = () => reader.read().catch(() => ({ done: true }));
  let pending = "";
  for (let read = await next(); !read.done; read = await next()) {
    const events = (pending + read.value).split("\n\n");
    pending = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection to the server ended before the reply did.");
}

// The log

// Prose and Markdown's fenced code, as [tag, text]. A fence that is still open runs to the end.
function blocksOf(text) {
  const blocks = [["DIV", []]];
  let open = null;
  for (const line of text.split(/\r?\n/)) {
    const fence = /^(?<indent>[ \t]*)(?<marks>`{3,}(?!.*`)|~{3,})(?<info>.*)$/.exec(line)?.groups;
    // A fence that is set in by four more columns belongs to the code.
    const closes = open && fence?.marks.startsWith(open.marks) && !fence.info.trim() && fence.indent.length < open.indent.length + 4;
    if (open ? closes : fence) {
      open = open ? null : fence;
      blocks.push([open ? "PRE" : "DIV", []]);
    } else {
      blocks.at(-1)[1].push(open && line.startsWith(open.indent) ? line.slice(open.indent.length) : line);
    }
  }
  const joined = blocks.map(([tag, lines]) => [tag, lines.join("\n")]);
  return joined.map(([tag, body]) => [tag, tag === "PRE" ? body : body.replace(/^\n+/, "").trimEnd()]);
}

// Appends where it can, which keeps the reader's selection while the reply grows.
function setText(element, text) {
  const shown = element.textContent;
  if (!text.startsWith(shown)) element.textContent = text;
  else if (text !== shown) element.append(text.slice(shown.length));
}

function setBlocks(parent, text) {
  const blocks = blocksOf(text); // prose and code alternate, so a position keeps its tag
  while (parent.children.length > blocks.length) parent.lastChild.remove();
  blocks.forEach(([tag, body], index) => {
    setText(parent.children[index] ?? parent.appendChild(document.createElement(tag)), body);
  });
}

// Keeps the newest text in view, unless the reader has scrolled up.
function following(change) {
  const log = byId("log");
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  change();
  if (atEnd) log.scrollTop = log.scrollHeight;
}

// Makes the log show `turns`. Only its end ever changes.
function draw() {
  const log = byId("log");
  while (log.children.length > turns.length) log.lastChild.remove();
  for (let index = Math.max(log.children.length - 1, 0); index < turns.length; index++) {
    const turn = turns[index];
    const element = log.children[index] ?? log.appendChild(byId("turn").content.firstElementChild.cloneNode(true));
    setText(element.querySelector(".user"), turn.question);
    setBlocks(element.querySelector(".reasoning"), turn.reasoning);
    setBlocks(element.querySelector(".assistant .content"), turn.content);
    element.querySelector("details").hidden = !turn.reasoning;
    element.querySelector(".status").textContent = [turn.speed, turn.note].filter(Boolean).join(" · ") || "Waiting…";
  }
}

function showProblem(message) {
  byId("problem").hidden = !message;
  byId("reason").textContent = message;
}

// A turn

// Ends the last turn early. If the model wrote nothing, its question leaves the chat and returns to the box.
function cut(note) {
  const turn = turns.at(-1);
  Object.assign(turn, { note, open: false });
  if (turn.content || turn.reasoning) return turn;
  turns.pop();
  byId("input").value = [turn.question, byId("input").value].filter(Boolean).join("\n\n");
  return null;
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = Boolean(controller);
  byId("stop").hidden = !controller;
  save();
}

async function write(turn, signal) {
  const messages = turns.flatMap(({ question, content }) => [
    { role: "user", content: question },
    { role: "assistant", content },
  ]);
  const stream_options = { include_usage: true, continuous_usage_stats: true };
  const body = JSON.stringify({ messages: messages.slice(0, -1), stream: true, stream_options });
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  if (!byId("model").textContent) showModel();
  let first = null;
  let frame = null;
  for await (const { choices: [choice], usage } of chunksOf(response)) {
    if (!choice) continue;
    turn.content += choice.delta.content ?? "";
    turn.reasoning += choice.delta.reasoning ?? "";
    if (choice.finish_reason === "length") turn.note = "cut at the length limit";
    const now = { time: performance.now(), tokens: usage.completion_tokens };
    first ??= now;
    const rate = (1000 * (now.tokens - first.tokens)) / (now.time - first.time);
    turn.speed = `${now.tokens} tokens` + (rate > 0 && rate < Infinity ? ` · ${rate.toFixed(1)} tokens/s` : "");
    cancelAnimationFrame(frame); // tokens can come faster than frames
    frame = requestAnimationFrame(() => following(draw));
  }
}

async function ask(question) {
  const turn = { question, reasoning: "", content: "", speed: "", note: "", open: true };
  const controller = new AbortController();
  turns.push(turn);
  showProblem("");
  setRunning(controller);
  draw();
  byId("log").scrollTop = byId("log").scrollHeight;
  byId("input").focus();
  const error = await write(turn, controller.signal).catch((error) => error);
  if (running !== controller) return; // "New chat" has ended it
  const failed = error && !controller.signal.aborted;
  following(() => {
    turn.open = false;
    broken = error ? cut(failed ? "cut by an error" : "stopped") : null;
    showProblem(failed ? error.message : "");
    setRunning(null);
    draw();
  });
}

// The controls

// Send, Stop and Retry change places when clicked, so a double click's second half would undo its first.
document.addEventListener("click", (event) => {
  if (event.detail < 2 || !event.target.matches("button")) return;
  event.preventDefault();
  event.stopPropagation();
  byId("input").focus();
}, { capture: true });
byId("form").addEventListener("submit", (event) => {
  event.preventDefault();
  const text = byId("input").value;
  if (running || !text.trim()) return;
  byId("input").value = "";
  ask(text);
});
byId("input").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!event.repeat) byId("form").requestSubmit();
});
byId("input").addEventListener("input", () => remember("draft", byId("input").value));
byId("stop").addEventListener("click", () => {
  running?.abort();
  byId("input").focus();
});
byId("retry").addEventListener("click", () => {
  showProblem("");
  if (broken) ask(turns.pop().question);
  else byId("form").requestSubmit();
});
byId("clear").addEventListener("click", () => {
  running?.abort();
  turns = [];
  showProblem("");
  setRunning(null);
  draw();
  byId("input").focus();
});
byId("key").addEventListener("change", showModel);
addEventListener("pagehide", save);

turns = recall("turns") ?? [];
byId("input").value = recall("draft") ?? "";
byId("key").value = recall("key") ?? "";
if (turns.at(-1)?.open) cut("stopped");
save();
following(draw);
showModel();
