// Text from the model or the user reaches the page as text nodes only, never as markup.
"use strict";

const byId = (id) => document.getElementById(id);
let conversation = [];
let running = null; // the AbortController of the reply that is being written

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (byId("key").value) headers.Authorization = `Bearer ${byId("key").value}`;
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401) byId("key").hidden = false;
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered ${response.status}.`);
}

async function showModel() {
  try {
    byId("model").textContent = (await (await call("v1/models")).json()).data[0].id;
  } catch (error) {
    byId("model").textContent = byId("key").hidden ? error.message : "Enter the server's API key.";
  }
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const events = (pending + read.value).split("\n\n");
    pending = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection ended before the reply did.");
}

// Keeps the newest text in view, unless the reader has scrolled up.
function following(change) {
  const log = byId("log");
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  change();
  if (atEnd) log.scrollTop = log.scrollHeight;
}

class Reply {
  constructor() {
    this.element = byId("reply").content.firstElementChild.cloneNode(true);
    this.status = this.element.querySelector(".status");
    this.content = this.reasoning = this.speed = this.note = "";
    this.first = null;
    this.drawing = false;
  }

  add({ choices: [choice], usage }) {
    if (!choice) return;
    this.content += choice.delta.content ?? "";
    this.reasoning += choice.delta.reasoning ?? "";
    if (choice.finish_reason === "length") this.note = "cut at the length limit";
    const now = { time: performance.now(), tokens: usage.completion_tokens };
    this.first ??= now;
    const rate = (1000 * (now.tokens - this.first.tokens)) / (now.time - this.first.time);
    this.speed = `${now.tokens} tokens` + (rate > 0 && rate < Infinity ? ` · ${rate.toFixed(1)} tokens/s` : "");
    // Tokens can come faster than frames.
    if (!this.drawing) requestAnimationFrame(() => this.draw());
    this.drawing = true;
  }

  draw() {
    this.drawing = false;
    following(() => {
      for (const name of ["content", "reasoning"]) {
        const part = this.element.querySelector(`.${name}`);
        const added = this[name].slice(part.textContent.length);
        if (added) part.append(added);
      }
      this.element.querySelector("details").hidden = !this.reasoning;
      this.status.textContent = [this.speed, this.note].filter(Boolean).join(" · ");
    });
  }
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = Boolean(controller);
  byId("stop").hidden = !controller;
  byId("input").focus();
}

async function ask(text) {
  const question = Object.assign(document.createElement("article"), { className: "user content", textContent: text });
  const reply = new Reply();
  const turns = conversation; // "New chat" may replace it meanwhile
  const turn = { role: "user", content: text };
  byId("log").append(question, reply.element);
  byId("log").scrollTop = byId("log").scrollHeight;
  setRunning(new AbortController());
  try {
    const stream_options = { include_usage: true, continuous_usage_stats: true };
    const body = JSON.stringify({ messages: [...turns, turn], stream: true, stream_options });
    const response = await call("v1/chat/completions", { method: "POST", body, signal: running.signal });
    for await (const chunk of chunksOf(response)) reply.add(chunk);
  } catch (error) {
    const stopped = running.signal.aborted;
    reply.note = stopped ? "stopped" : error.message;
    reply.status.classList.toggle("failed", !stopped);
    if (!stopped && !reply.content) byId("input").value ||= text;
  }
  if (reply.content) turns.push(turn, { role: "assistant", content: reply.content });
  reply.draw();
  setRunning(null);
}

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
  byId("form").requestSubmit();
});
byId("stop").addEventListener("click", () => running?.abort());
byId("clear").addEventListener("click", () => {
  running?.abort();
  conversation = [];
  byId("log").replaceChildren();
  byId("input").focus();
});
byId("key").addEventListener("change", showModel);
showModel();
