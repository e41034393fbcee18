// A story counts as seen once half of it has been on screen for a second.
const SHARE = 0.5, MILLISECONDS = 1000;

const $ = (id) => document.getElementById(id);
const page = new URLSearchParams(location.search).get("story");
const unseen = new Map(); // from a story's element to its event
const timers = new Map();
const waiting = [];
let sending;

// With keepalive, the browser delivers a request even if the page unloads.
async function call(name, fields) {
  const body = JSON.stringify(fields);
  const answer = await fetch(`/api/${name}`, { method: "POST", body, keepalive: true });
  const result = await answer.json();
  $("trouble").textContent = answer.ok ? "" : result.message;
  if (!answer.ok) throw Object.assign(new Error(result.message), { isFinal: answer.status < 500 });
  return result;
}

// It resolves once all that was sent so far has been answered.
function send() {
  const events = waiting.splice(0);
  const again = (error) => error.isFinal || waiting.unshift(...events); // A repeat counts once.
  const sent = events.length && call("events", { events }).catch(again);
  return (sending = Promise.allSettled([sending, sent]).then(() => {}));
}

function report(item, event) {
  if (unseen.delete(item) || event?.clicked) waiting.push(event);
}

const screen = new IntersectionObserver((entries) => {
  for (const { target, intersectionRatio } of entries) {
    clearTimeout(timers.get(target));
    if (intersectionRatio >= SHARE && !document.hidden)
      timers.set(target, setTimeout(() => report(target, unseen.get(target)), MILLISECONDS));
  }
}, { threshold: SHARE });

function watch() {
  screen.disconnect();
  timers.forEach(clearTimeout);
  for (const item of unseen.keys()) screen.observe(item);
}

function itemOf({ news_id, title, data }, impression_id) {
  const item = document.createElement("li"), link = item.appendChild(document.createElement("a"));
  const isLink = /^(https?:|\/)/.test(data?.link);
  link.href = isLink ? data.link : `/?story=${encodeURIComponent(news_id)}`;
  if (data?.picture) link.append(Object.assign(new Image(), { src: data.picture, alt: "" }));
  link.append(title); // as text, and never as HTML
  link.onclick = link.onauxclick = ({ button }) => {
    if (button > 1) return; // The right button only opens a menu.
    report(item, { news_id, impression_id, clicked: true });
    send();
  };
  unseen.set(item, { news_id, impression_id, clicked: false });
  return item;
}

async function show() {
  const interests = ($("interests").subjects.value = localStorage.interests ?? "").split(",");
  const answer = await call("recommend", { interests, page });
  unseen.clear();
  $("list").replaceChildren(...answer.recommendations.map((s) => itemOf(s, answer.request_id)));
  $("login").hidden = answer.is_logged_in;
  $("logout").hidden = !answer.is_logged_in;
  watch();
}

// What the reader has seen is sent first, so that it counts for the reader that they were.
function onSubmit(id, change) {
  $(id).onsubmit = (event) => {
    event.preventDefault();
    timers.forEach(clearTimeout);
    send().then(() => change(event.target)).then(show);
  };
}

onSubmit("interests", (form) => (localStorage.interests = form.subjects.value));
onSubmit("login", (form) => call("login", { name: form.account.value }));
onSubmit("logout", () => call("logout", {}).then(() => delete localStorage.interests));
setInterval(send, MILLISECONDS);
document.addEventListener("visibilitychange", () => (document.hidden && send(), watch()));
if (page) {
  $("heading").textContent = "Read next";
  call("story", { id: page }).then(({ title }) => Object.assign($("story"), { textContent: title, hidden: false }));
}
show();
