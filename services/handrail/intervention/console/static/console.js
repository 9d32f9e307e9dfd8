// Sends forms and keeps pages up to date. All markup comes from the server, already escaped.

const LOOK_EVERY = 2000;
const language = document.documentElement.lang;
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const byId = (id) => document.getElementById(id);
const csrfToken = (page) => page.querySelector("meta[name=csrf]")?.content;

// Times

const UNITS = { day: 86400, hour: 3600, minute: 60, second: 1 };
const clock = { hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23" };
const formats = {
  clock: new Intl.DateTimeFormat(language, clock),
  date: new Intl.DateTimeFormat(language, { month: "short", day: "numeric", ...clock }),
  whole: new Intl.DateTimeFormat(language, { dateStyle: "medium", timeStyle: "long" }),
  relative: {
    format(moment) {
      const seconds = (moment - Date.now()) / 1000;
      const unit = Object.keys(UNITS).find((u) => Math.abs(seconds) >= 2 * UNITS[u]) ?? "second";
      return new Intl.RelativeTimeFormat(language).format(Math.round(seconds / UNITS[unit]), unit);
    },
  },
};

function localise(root, selector = "time") {
  for (const time of all(selector, root)) {
    const moment = new Date(time.dateTime);
    time.textContent = formats[time.dataset.style].format(moment);
    time.title = formats.whole.format(moment);
  }
}

// Forms

const attempts = new WeakMap();

function tell(form, message, tone) {
  Object.assign(form.querySelector("output"), { textContent: message, className: tone });
}

function close(form, message, tone) {
  form.classList.add("closed");
  form.querySelector("fieldset").disabled = true;
  tell(form, message, tone);
}

async function post(form, body) {
  // Sent again after a lost answer, it keeps its id and so gets its first verdict.
  if (attempts.get(form)?.body !== body) {
    attempts.set(form, { body, id: crypto.getRandomValues(new Uint32Array(4)).join("-") });
  }
  const url = new URL(form.getAttribute("action"), location);
  url.searchParams.set("lang", language);
  const headers = {
    "Content-Type": "application/json",
    "Handrail-CSRF": csrfToken(document),
    "Idempotency-Key": attempts.get(form).id,
  };
  try {
    const response = await fetch(url, { method: "POST", headers, body });
    const answer = await response.json();
    if (response.status < 500) attempts.delete(form);
    return { ok: response.ok, message: answer.detail, ...answer };
  } catch {
    return { message: document.body.dataset.unreachable };
  }
}

document.addEventListener("submit", async (event) => {
  const { target: form, submitter } = event;
  if (form.method !== "post" || submitter?.formMethod === "dialog") return;
  event.preventDefault();
  if (form.matches(".sending, .closed")) return;
  const fields = Object.fromEntries(new FormData(form));
  form.classList.add("sending");
  tell(form, "", "");
  const answer = await post(form, JSON.stringify({ ...fields, action: submitter?.value ?? "" }));
  form.classList.remove("sending");
  if (answer.reload) return location.reload();
  if (answer.go) return location.assign(answer.go);
  (answer.done ? close : tell)(form, answer.message, answer.ok ? "good" : "bad");
  for (const row of all("[data-confirm]", form)) {
    row.hidden = !answer.confirm;
    Object.assign(row.control, { checked: false, value: answer.confirm });
  }
  form.querySelector("output").focus();
  if (answer.done) form.closest("dialog")?.close();
});

document.addEventListener("click", (event) => {
  // The second half of a double click may land on a page that the first half opened.
  if (event.detail > 1 && event.target.closest("form[method=post] button")) event.preventDefault();
  byId(event.target.dataset.opens)?.showModal();
});

// Keeping up

// Changes only what differs, so that focus and selected text stay where they are.
function morph(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (!old.cloneNode().isEqualNode(fresh.cloneNode())) return old.replaceWith(fresh);
  const [olds, freshes] = [[...old.childNodes], [...fresh.childNodes]];
  freshes.forEach((node, n) => (olds[n] ? morph(olds[n], node) : old.append(node)));
  olds.slice(freshes.length).forEach((node) => node.remove());
}

// A request is never moved, replaced or emptied. One that has closed is only switched off.
function updateRequests(fresh) {
  const [shown, open] = [all("form.request"), all("form.request", fresh)];
  const inbox = fresh.getElementById("inbox");
  for (const form of shown) {
    const isBeyondThePage = Number(form.dataset.created) <= Number(inbox?.dataset.reaches);
    // Whoever is still owed a verdict must be able to ask for it again.
    if (attempts.has(form) || form.matches(".closed")) continue;
    if (fresh.getElementById(form.id) || isBeyondThePage) continue;
    close(form, form.closest("[data-closed]").dataset.closed, "");
  }
  if (!inbox || open.every((form) => byId(form.id))) return;
  if (shown.length) byId("news").hidden = false;
  else byId("inbox").replaceWith(inbox);
}

function updateTimeline(fresh) {
  const [timeline, news] = [byId("timeline"), fresh.getElementById("timeline")];
  if (!timeline) return;
  timeline.append(...news.children);
  timeline.dataset.length = news.dataset.length;
}

// Unlike fetch, this parses markup without a sink that the content policy forbids.
function load(url) {
  return new Promise((resolve) => {
    const request = Object.assign(new XMLHttpRequest(), { responseType: "document", timeout: 20000 });
    request.onloadend = () => resolve(request);
    request.open("GET", url);
    request.send();
  });
}

async function look() {
  const url = new URL(location);
  url.searchParams.set("live", "1");
  url.searchParams.set("lang", language);
  if (byId("timeline")) url.searchParams.set("from", byId("timeline").dataset.length);
  const { status, response: fresh } = await load(url);
  const { stale, signedOut } = document.body.dataset;
  const isOthers = status === 401 || (status === 200 && csrfToken(fresh) !== csrfToken(document));
  const trouble = isOthers ? signedOut : status === 200 ? "" : stale;
  if (byId("connection").textContent !== trouble) byId("connection").textContent = trouble;
  if (trouble) return;
  localise(fresh);
  localise(document, "form.request time");
  updateRequests(fresh);
  updateTimeline(fresh);
  for (const part of all("[data-live]")) morph(part, fresh.getElementById(part.id));
}

async function keepUp() {
  while (document.querySelector("[data-live]") && !document.querySelector("[data-ended]")) {
    await new Promise((resolve) => setTimeout(resolve, LOOK_EVERY));
    if (!document.hidden) await look();
  }
}

localise(document);
for (const zone of all("[name=zone]")) zone.value = formats.date.resolvedOptions().timeZone;
keepUp();
