// Everything that comes from a task enters the page as text, never as markup.

const WORDS = {
  en: {
    otherLanguage: "中文",
    key: "Your operator key",
    remember: "Remember it on this device",
    signIn: "Sign in",
    signOut: "Sign out",
    wrongKey: "This is not an operator's key.",
    unknownTask: "This key's tenant has no such task.",
    unreachable: "No answer came. Please try again.",
    closed: "This request is no longer open.",
    next: "Show the task's open request",
    comment: "Comment (optional)",
    answer: "Answer",
    answerLabel: "Your answer: JSON, or else text",
    resultLabel: "If it happened, its result (optional): JSON, or else text",
    until: "Until",
    approvers: "Approvers",
    votes: "Votes",
    edit: "Edit arguments",
    save: "Save and ask again",
    saveAndApprove: "Save and approve",
    cancel: "Cancel",
    unchanged: "Nothing was changed.",
    notJson: "is not JSON. Text needs its double quotes.",
    masked: "still has a masked part (****). Type the whole value.",
    recorded: "Recorded: ",
    refused: "Not applied: ",
  },
  zh: {
    otherLanguage: "English",
    key: "你的操作员密钥",
    remember: "在此设备上记住",
    signIn: "登录",
    signOut: "退出",
    wrongKey: "这不是操作员的密钥。",
    unknownTask: "此密钥所属的租户没有这个任务。",
    unreachable: "没有收到响应，请重试。",
    closed: "此请求已结束。",
    next: "查看该任务待处理的请求",
    comment: "备注（可选）",
    answer: "回答",
    answerLabel: "你的回答：JSON 或文本",
    resultLabel: "若已发生，其结果（可选）：JSON 或文本",
    until: "截止",
    approvers: "审批人",
    votes: "已同意",
    edit: "修改参数",
    save: "保存并重新审批",
    saveAndApprove: "保存并批准",
    cancel: "取消",
    unchanged: "没有任何修改。",
    notJson: "不是有效的 JSON，文本须加英文双引号。",
    masked: "仍含有被遮盖的部分（****），请输入完整的值。",
    recorded: "已记录：",
    refused: "未生效：",
  },
};
const STORED_KEY = "handrail.key";

const $ = (id) => document.getElementById(id);
const query = new URLSearchParams(location.search);
const task = query.get("task") ?? "";
let language = (query.get("lang") ?? navigator.language).startsWith("zh") ? "zh" : "en";
let wanted = query.get("id");
let key = localStorage.getItem(STORED_KEY);
let attempt = {};

const say = (name) => WORDS[language][name];
const tell = (text) => ($("notice").textContent = text);
const element = (tag, textContent, more) =>
  Object.assign(document.createElement(tag), { textContent }, more);

function isJson(text) {
  try {
    JSON.parse(text);
    return true;
  } catch {
    return false;
  }
}

// Values stay JSON text from end to end, so that no long number is rounded.
const object = (pairs) => `{${pairs.map(([name, json]) => `${JSON.stringify(name)}:${json}`)}}`;

async function call(path, options = {}) {
  try {
    const headers = { Authorization: `Bearer ${key}`, ...options.headers };
    const response = await fetch(path, { ...options, headers });
    return response.status < 500 ? { status: response.status, ...(await response.json()) } : null;
  } catch {
    return null;
  }
}

function show(part) {
  document.documentElement.lang = language;
  for (const node of document.querySelectorAll("[data-say]")) node.textContent = say(node.dataset.say);
  for (const id of ["sign-in", "request", "next"]) $(id).hidden = id !== part;
  $("sign-out").hidden = !key;
}

function signOut(notice = "") {
  key = null;
  localStorage.removeItem(STORED_KEY);
  for (const id of ["you", "heading", "title", "arguments", "text", "facts", "buttons"]) {
    $(id).replaceChildren();
  }
  show("sign-in");
  tell(notice);
}

async function load(notice = "") {
  if (!key) return signOut();
  const reply = await call(`request.json?${new URLSearchParams({ task, lang: language })}`);
  if (reply?.status === 401 || reply?.status === 403) return signOut(say("wrongKey"));
  if (reply?.status !== 200) {
    show();
    return tell(notice || say(reply ? "unknownTask" : "unreachable"));
  }
  $("you").textContent = reply.you;
  wanted ??= reply.request?.id;
  // A newer request is never put where the reader expects the one that they came for.
  const open = reply.request && reply.request.id === wanted;
  show(open ? "request" : reply.request && "next");
  tell(notice || (open ? "" : say("closed")));
  if (open) render(reply.request);
}

function render(request) {
  const { decisions, approvers, approved_by: votes } = request;
  $("heading").textContent = `${request.heading} · ${task}`;
  $("title").textContent = request.title;
  $("text").textContent = request.text;
  $("arguments").replaceChildren(
    ...request.arguments.flatMap(({ label, json }) => [element("dt", label), element("dd", json)]),
  );
  $("facts").textContent = [
    request.expires_at && `${say("until")}: ${new Date(request.expires_at).toLocaleString(language)}`,
    approvers.length && `${say("approvers")}: ${approvers.join(", ")}`,
    request.required > 1 && `${say("votes")}: ${votes.length}/${request.required} ${votes.join(", ")}`,
  ].filter(Boolean).join("\n");
  $("result-row").hidden = !(decisions.happened || "answer" in decisions);
  $("result-label").textContent = say("answer" in decisions ? "answerLabel" : "resultLabel");
  const actions = Object.entries(decisions).map(([decision, label]) => [
    label ?? say(decision),
    (chosen) => decide(request, decision, chosen),
  ]);
  const editable = request.arguments.length && request.kind !== "unknown_outcome";
  offer(editable ? [...actions, [say("edit"), () => edit(request)]] : actions);
}

function offer(actions) {
  $("buttons").replaceChildren(
    ...actions.map(([label, act], n) =>
      element("button", label, { className: n ? "" : "main", onclick: () => act(label) }),
    ),
  );
}

function decide(request, decision, label) {
  const typed = ["answer", "happened"].includes(decision) ? $("result").value.trim() : "";
  if (decision === "answer" && !typed) return $("result").focus();
  const result = typed ? [["result", isJson(typed) ? typed : JSON.stringify(typed)]] : [];
  return send(request, label, { intervention_type: "confirm", decision }, result);
}

function edit(request) {
  const fields = request.arguments.map(({ label, json }, n) => {
    const field = element("textarea", json, { ariaLabel: label, spellcheck: false });
    $("arguments").querySelectorAll("dd")[n].replaceChildren(field);
    return field;
  });
  const save = (decision) => (label) => {
    const changed = request.arguments
      .map((argument, n) => ({ ...argument, typed: fields[n].value }))
      .filter(({ json, typed }) => typed !== json);
    if (!changed.length) return tell(say("unchanged"));
    for (const { label: name, json, typed } of changed) {
      if (!isJson(typed)) return tell(`${name} ${say("notJson")}`);
      if (json.includes("****") && typed.includes("****")) return tell(`${name} ${say("masked")}`);
    }
    const params = object(changed.map(({ name, typed }) => [name, typed]));
    return send(request, label, { intervention_type: "modify", decision }, [["new_params", params]]);
  };
  offer(
    request.kind === "approval"
      ? [[say("saveAndApprove"), save("approve")], [say("save"), save()], [say("cancel"), () => load()]]
      : [[request.decisions.retry, save()], [say("cancel"), () => load()]],
  );
}

async function send(request, label, message, spelled) {
  const fields = { ...message, request_id: request.id, comment: $("comment").value.trim() };
  const plain = Object.entries(fields).filter(([, value]) => value);
  const body = object([...plain.map(([name, value]) => [name, JSON.stringify(value)]), ...spelled]);
  // Sent again after a lost answer, it keeps its id and so gets its first verdict.
  if (attempt.body !== body) attempt = { body, id: crypto.getRandomValues(new Uint32Array(4)).join("-") };
  $("request").disabled = true;
  const verdict = await call(`v1/tasks/${encodeURIComponent(task)}/interventions`, {
    method: "POST",
    headers: { "Content-Type": "application/json", "Idempotency-Key": attempt.id },
    body,
  });
  $("request").disabled = false;
  if (!verdict) return tell(say("unreachable"));
  attempt = {};
  if (!verdict.applied) return tell(say("refused") + verdict.detail);
  $("comment").value = $("result").value = "";
  return load(say("recorded") + label);
}

$("sign-in").onsubmit = (event) => {
  event.preventDefault();
  key = $("key").value.trim();
  $("key").value = "";
  if ($("remember").checked) localStorage.setItem(STORED_KEY, key);
  load();
};
$("sign-out").onclick = () => signOut();
$("language").onclick = () => {
  language = language === "zh" ? "en" : "zh";
  load();
};
$("next").onclick = () => {
  wanted = null;
  load();
};
load();
