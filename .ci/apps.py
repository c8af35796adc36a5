"""Crawls four real applications with an administrator's login, and checks what is requested, stored and shown.

    python .ci/apps.py [APP...]       check these, or all
    python .ci/apps.py --serve APP    only start and fill one, and wait

Needs Debian's dokuwiki, mediawiki, php-cli, php-sqlite3, php-xml, redmine, redmine-sqlite and ruby-webrick,
and gitea on PATH.
"""

import argparse
import base64
import hashlib
import html
import http.client
import http.server
import json
import os
import re
import shlex
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Callable, NamedTuple
from urllib.parse import unquote

import requests
from rig import LOOPBACK, OURS, Stdio

USER, PASSWORD = "keeper", "test-only-pass-123"
REQUESTS_PER_PAGE = 3
CRAWL_SECONDS = 120

# What the applications are filled with. A page or a ticket is recognised by its text, which stands nowhere else.

HOME, HOME_TEXT = "Home", "Welcome to the handbook of the harbour office."
PAGES = {
    "Gateway": "Connect the tunnel to the host named newgate before you open any internal service. "
    "It accepts hardware keys only, and drops a connection that has been idle for twenty minutes.",
    "Rollback": "To undo a release, switch the balancer back to the blue pool and freeze the queue. "
    "Then tell the duty officer which build is live, and keep the broken one for the review.",
    "History": "The office was founded when the north quay opened. A berth cost forty shillings then, "
    "and the ledgers were kept by two clerks in the loft above the chandlery.",
    "Backups": "Snapshots are taken nightly and kept for ninety days in the cellar vault. "
    "A restore is rehearsed on the first Monday of each quarter, on the spare machine.",
    "Onboarding": "New colleagues collect a badge and a laptop at the front desk. "
    "In the first week they shadow a pilot, tour the locks and take the course in first aid.",
    "Expenses": "Hand in receipts within thirty days. Train journeys are refunded in second class, "
    "and a hotel needs the approval of a manager if it costs more than the daily rate.",
    "Holidays": "Everyone has twenty-eight days of leave. Ask two weeks ahead, "
    "and find somebody who covers your watch during the regatta in August.",
    "Export": "Customs papers for outgoing freight are filed by noon on the day before sailing. "
    "Timber and livestock need a certificate of health as well.",
    "Printer": "The toner is in the attic.",
    "Parking": "Use bay nine.",
    "Lunch": "Soup on Fridays.",
}
EDITED, OLD_WORD = "Gateway", "oldgate"
OLD_TEXTS = [f"Connect the tunnel to {OLD_WORD}.", PAGES[EDITED].replace("newgate", OLD_WORD)]
LINKED = [*PAGES, "Unwritten"]  # from the home page

THINGS = "crane winch beacon turnstile radar dredger foghorn gangway".split()
FAULTS = {
    "overheats": "It gets too hot to touch after an hour, and the fan behind the cover hardly turns.",
    "rattles": "A bolt seems to be loose inside. The night watch hears it from across the basin.",
    "leaks": "There is oil on the ground each morning, probably from the seal that was changed in spring.",
    "stalls": "It stops without warning under load, and starts again only after the fuse is reset.",
}


class Ticket(NamedTuple):
    title: str
    text: str
    is_closed: bool


def tickets():
    """32, of which 27 are open: more than the first page of a list holds. The last two have the same title."""
    faults = [(thing, fault) for thing in THINGS for fault in FAULTS][:30]
    for number, (thing, fault) in enumerate(faults, 1):
        text = f"The {thing} at berth {number + 100} needs a mechanic. {FAULTS[fault]}"
        yield Ticket(f"The {thing} {fault}", text, number % 6 == 0)
    yield Ticket("Door is stuck", "The boathouse door jams at high tide. Lift it with the crowbar.", False)
    yield Ticket("Door is stuck", "The archive door will not open since the painters left.", False)


TICKETS = list(tickets())


def edits(link, home=HOME):
    """Names and texts, in the order in which they are saved. `link` is the markup of a link."""
    contents = "\n\n".join([HOME_TEXT, *map(link.format, LINKED)])
    return [*((EDITED, text) for text in OLD_TEXTS), *PAGES.items(), (home, contents)]


# The ground that an application stands on: a folder, a port, and a proxy that sees each request and each reply.


class Relay(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(f"{self.command} {self.path}")
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {name: value for name, value in self.headers.items() if name.lower() != "accept-encoding"}
        with closing(http.client.HTTPConnection("127.0.0.1", self.server.behind, timeout=60)) as link:
            link.request(self.command, self.path, sent or None, headers)
            reply = link.getresponse()
            body = reply.read()
        self.server.keys.update(re.findall(self.server.key_pattern, body.decode(errors="replace")))
        self.send_response_only(reply.status)
        for name, value in reply.getheaders():
            if name.lower() not in ("connection", "transfer-encoding", "content-length"):
                self.send_header(name, value)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_GET


class Proxy(http.server.ThreadingHTTPServer):
    """Collects the keys from the replies, because some applications write a new one on each page."""

    request_queue_size = 128

    def __init__(self, key_pattern):
        super().__init__(("127.0.0.1", 0), Relay)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.behind = probe.getsockname()[1]
        self.key_pattern, self.keys, self.requests = key_pattern, set(), []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, *_):
        pass


class Place:
    def __init__(self, stack, key_pattern):
        self.stack = stack
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.proxy = stack.enter_context(Proxy(key_pattern))
        stack.callback(self.proxy.shutdown)
        self.url, self.port = f"http://127.0.0.1:{self.proxy.server_port}", self.proxy.behind
        self.log = stack.enter_context(open(self.folder / "output.log", "ab"))
        self.options = {"cwd": self.folder, "env": dict(os.environ), "stdout": self.log, "stderr": self.log}
        self.session = new_session()

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def broken(self, problem):
        return SystemExit(f"{problem}\n{Path(self.log.name).read_text(errors='replace')[-3000:]}")

    def run(self, *line, text=""):
        if subprocess.run(line, input=text.encode(), **self.options).returncode:
            raise self.broken(f"Failed: {shlex.join(map(str, line))}")

    def start(self, *line):
        process = subprocess.Popen(line, stdin=subprocess.DEVNULL, start_new_session=True, **self.options)
        self.stack.callback(stop, process)
        until = time.monotonic() + 120
        while process.poll() is None and time.monotonic() < until:
            with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                return
            time.sleep(0.1)
        raise self.broken(f"{line[0]} did not start")

    def ask(self, method, path, **options):
        reply = self.session.request(method, self.url + path, timeout=60, **options)
        if not reply.ok:
            raise self.broken(f"{method} {path} gave {reply.status_code}: {reply.text[:300]}")
        return reply

    def submit(self, path, hidden, **fields):
        """Send the form at `path`, with its hidden field."""
        value = re.search(f'name="{hidden}"[^>]*? value="([^"]*)"', self.ask("GET", path).text)[1]
        self.ask("POST", path, data={hidden: html.unescape(value), **fields})


def new_session():
    session = requests.Session()
    session.trust_env = False
    return session


def stop(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def rows(path, query):
    with closing(sqlite3.connect(f"file:{path}?mode=ro", uri=True, timeout=30)) as db:
        return db.execute(query).fetchall()


def tables(path, names):
    return {name: rows(path, f"SELECT * FROM {name}") for name in names.split()}


def files(folder, *globs):
    paths = (path for glob in globs for path in folder.glob(glob) if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


# The applications. Each is started, filled and logged in to, and gives a function that takes a snapshot of its content.


def dokuwiki(place):
    wiki, data = Path("/usr/share/dokuwiki"), place.folder / "data"
    for name in "attic cache index locks log media media_attic media_meta meta pages tmp".split():
        (data / name).mkdir(parents=True)
    settings = {"savedir": str(data), "title": "Handbook", "useacl": 1, "superuser": USER, "updatecheck": 0}
    settings |= {"dnslookups": 0, "subscribers": 1}
    place.write("local.php", "<?php " + "".join(f"$conf[{name!r}] = {value!r};" for name, value in settings.items()))
    place.write("acl.auth.php", "* @ALL 0\n* @user 8\n")
    place.write("users.auth.php", f"{USER}:{hashlib.md5(PASSWORD.encode()).hexdigest()}:Keeper:k@a.example:user\n")
    preload = place.write("preload.php", f"<?php define('DOKU_CONF', '{place.folder}/');")
    php = ["php", "-d", f"auto_prepend_file={preload}", "-d", f"session.save_path={data / 'tmp'}"]
    for name, text in edits("[[{}]]", "start"):
        page = place.write("page.txt", f"====== {name} ======\n\n{text}")
        place.run(*php, wiki / "bin/dwpage.php", "-u", USER, "commit", "-m", "edited", page, name.lower())
        time.sleep(1 if text in OLD_TEXTS else 0)  # a revision is named by its second
    place.start(*php, "-S", f"127.0.0.1:{place.port}", "-t", wiki)
    place.ask("POST", "/doku.php", data={"do": "login", "u": USER, "p": PASSWORD})
    return lambda: files(data, "pages/*", "attic/*", "locks/*", "meta/*.changes", "meta/*.mlist")


MEDIAWIKI_SETTINGS = """
$wgGroupPermissions['*']['read'] = $wgGroupPermissions['*']['edit'] = false;
$wgEnableEmail = $wgPingback = $wgUseInstantCommons = false;
$wgJobRunRate = 0;
"""


def mediawiki(place):
    wiki, folder = Path("/usr/share/mediawiki"), place.folder
    place.options["env"]["MW_CONFIG_FILE"] = str(folder / "LocalSettings.php")
    paths = ["--dbtype", "sqlite", "--dbpath", folder, "--confpath", folder, "--server", place.url, "--scriptpath", ""]
    place.run("php", wiki / "maintenance/install.php", *paths, "--dbname", "wiki", "--pass", PASSWORD, "Handbook", USER)
    place.write("LocalSettings.php", (folder / "LocalSettings.php").read_text() + MEDIAWIKI_SETTINGS)
    for name, text in edits("[[{}]]", "Main Page"):
        author = [] if text in OLD_TEXTS else ["-u", USER]  # with two authors, the history offers a rollback
        place.run("php", wiki / "maintenance/edit.php", *author, name, text=text)
    place.run("php", wiki / "maintenance/runJobs.php")
    place.start("php", "-S", f"127.0.0.1:{place.port}", "-t", wiki)
    form = {"wpName": USER, "wpPassword": PASSWORD, "wpEditToken": "+\\", "authAction": "login"}
    place.submit("/index.php?title=Special:UserLogin", "wpLoginToken", **form)

    def snapshot():
        pages = rows(folder / "wiki.sqlite", "SELECT page_namespace, page_title, page_latest FROM page")
        return {"page": pages} | tables(folder / "wiki.sqlite", "revision text watchlist logging page_restrictions")

    return snapshot


GITEA_SETTINGS = """
I_AM_BEING_UNSAFE_RUNNING_AS_ROOT = true
[server]
HTTP_ADDR = 127.0.0.1
HTTP_PORT = {port}
ROOT_URL = {url}/
OFFLINE_MODE = true
DISABLE_SSH = true
[database]
DB_TYPE = sqlite3
PATH = {folder}/gitea.db
SQLITE_JOURNAL_MODE = WAL
[repository]
ROOT = {folder}/repositories
[security]
INSTALL_LOCK = true
[service]
REQUIRE_SIGNIN_VIEW = true
DISABLE_REGISTRATION = true
[picture]
DISABLE_GRAVATAR = true
ENABLE_FEDERATED_AVATAR = false
[mailer]
ENABLED = false
[cron.update_checker]
ENABLED = false
[log]
LEVEL = Warn
"""


def gitea(place):
    folder, repository = place.folder, f"/api/v1/repos/{USER}/handbook"
    settings = place.write("app.ini", GITEA_SETTINGS.format(port=place.port, url=place.url, folder=folder))
    line = ["gitea", "--work-path", folder, "--config", settings]
    place.run(*line, "migrate")
    account = ["--username", USER, "--password", PASSWORD, "--email", "k@a.example", "--must-change-password=false"]
    place.run(*line, "admin", "user", "create", "--admin", *account)
    place.start(*line, "web")
    request = {"name": "filling", "scopes": ["all"]}
    token = place.ask("POST", f"/api/v1/users/{USER}/tokens", json=request, auth=(USER, PASSWORD)).json()["sha1"]

    def api(method, path, **fields):
        place.ask(method, path, json=fields, headers={"Authorization": f"token {token}"})

    api("POST", "/api/v1/user/repos", name="handbook", private=True, auto_init=True)
    written = set()
    for name, text in edits("[[{}]]"):
        method, path = ("PATCH", f"page/{name}") if name in written else ("POST", "new")
        api(method, f"{repository}/wiki/{path}", title=name, content_base64=base64.b64encode(text.encode()).decode())
        written.add(name)
    for ticket in TICKETS:
        api("POST", f"{repository}/issues", title=ticket.title, body=ticket.text, closed=ticket.is_closed)
    place.submit("/user/login", "_csrf", user_name=USER, password=PASSWORD)
    del place.session.cookies["_csrf"]  # or the key would be masked just because it is in the header
    names = "issue comment issue_watch watch star stopwatch"
    return lambda: tables(folder / "gitea.db", names) | files(folder, "repositories/*/*/refs/heads/*")


REDMINE_PROGRAM = """
webrick = Gem::Specification.find_by_name('webrick').full_require_paths
require '/usr/share/redmine/config/environment'
$LOAD_PATH.concat(webrick)  # Redmine's Gemfile names no web server
given = JSON.parse(File.read(ARGV[0]))
ActionMailer::Base.perform_deliveries = false
Setting.notified_events, Setting.gravatar_enabled, Setting.login_required = [], '0', '1'
user = User.current = User.find_by!(login: 'admin')
user.update!(login: given['user'], password: given['password'], must_change_passwd: false)
project = Project.create!(name: 'Handbook', identifier: 'handbook', is_public: false)
wiki = project.reload.wiki
wiki.update!(start_page: given['home'])
given['edits'].each do |name, text|
  page = wiki.find_or_new_page(name)
  content = page.content || WikiContent.new(page: page)
  content.text, content.author = "h1. #{name}\\n\\n#{text}", user
  page.save_with_content(content) or raise 'The page was not saved'
end
given['tickets'].each do |title, text, is_closed|
  ticket = Issue.create!(project: project, tracker: Tracker.first, author: user, subject: title, description: text)
  ticket.reload.init_journal(user)
  ticket.update!(status: IssueStatus.find_by!(is_closed: true)) if is_closed
end
Rack::Handler::WEBrick.run(Rails.application, Host: '127.0.0.1', Port: given['port'])
"""


def redmine(place):
    database = place.folder / "redmine.db"
    shutil.copy("/var/lib/dbconfig-common/sqlite3/redmine/instances/default/redmine_default", database)  # still empty
    place.write("config/database.yml", f"production:\n  adapter: sqlite3\n  database: {database}\n  timeout: 30000\n")
    place.write("config/secret_key.txt", os.urandom(32).hex())
    place.write("log/production.log", "")
    instance = "../../../.." + str(place.folder)  # Debian takes it as a path below /usr/share/redmine/instances
    place.options["env"] |= {"RAILS_ENV": "production", "REDMINE_INSTANCE": instance}
    given = {"user": USER, "password": PASSWORD, "port": place.port, "home": HOME}
    filling = place.write("given.json", json.dumps(given | {"edits": edits("[[{}]]"), "tickets": TICKETS}))
    place.start("/usr/bin/ruby", place.write("serve.rb", REDMINE_PROGRAM), filling)
    place.submit("/login", "authenticity_token", username=USER, password=PASSWORD)
    return lambda: tables(database, "wiki_pages wiki_contents wiki_content_versions issues journals watchers projects")


class App(NamedTuple):
    set_up: Callable
    starts: list
    include: list
    exclude: list
    samples: list  # pages that are read afresh in the search for keys; the first also shows whether the login holds
    key_pattern: str  # finds the login's keys in a reply
    tickets: list = []


APPS = {
    "dokuwiki": App(
        dokuwiki,
        starts=["/"],
        include=["doku.php?id=*"],
        exclude=["*&*"],
        samples=["/doku.php?id=gateway", "/doku.php?id=gateway&do=index"],
        key_pattern=r'sectok(?:=|" value=")(\w{32})',
    ),
    "mediawiki": App(
        mediawiki,
        starts=["/"],
        include=["index.php/*"],
        exclude=["*:*"],
        samples=["/index.php/Gateway", "/index.php/Special:RecentChanges"],
        key_pattern=r'(?i)token(?:=|":"|" value=")([0-9a-f]{32,})',
    ),
    "gitea": App(
        gitea,
        starts=[f"/{USER}/handbook"],
        include=["wiki", "issues", "issues?type=all&state=all", "issues?page=*"],
        exclude=["*action=*", "issues/new", "*.md"],
        samples=[f"/{USER}/handbook/{path}" for path in ("wiki/Gateway", "issues", "issues/1")],
        key_pattern=r"""(?:csrfToken: '|name="_csrf" value="|"x-csrf-token": ")([\w-]{20,})""",
        tickets=TICKETS,
    ),
    "redmine": App(
        redmine,
        starts=["/projects/handbook/wiki", "/issues?status_id=*"],
        include=["handbook/wiki", "issues/[0-9]*", "*[?]page=*"],
        exclude=["wiki/*/*", "issues/*/*", "{new,index,date_index}", "*.{pdf,html,txt,atom*}", "*{parent,sort,tab}=*"],
        samples=["/projects/handbook/wiki/Gateway", "/projects/handbook/issues", "/issues/1"],
        key_pattern=r'(?:[?;&]key=|name="csrf-token" content="|name="authenticity_token" value=")([\w+/=-]{40,})',
        tickets=TICKETS,
    ),
}


@contextmanager
def running(app):
    """Gives the place, the login's cookies, and the function that takes a snapshot."""
    with ExitStack() as stack:
        place = Place(stack, app.key_pattern)
        snapshot = app.set_up(place)
        cookies = "; ".join(f"{cookie.name}={cookie.value}" for cookie in place.session.cookies)
        if not is_let_in(app, place, cookies) or is_let_in(app, place, ""):
            raise place.broken("The wiki should be readable with the login, and only with it")
        yield place, cookies, snapshot


def is_let_in(app, place, cookies):
    reply = new_session().get(place.url + app.samples[0], headers={"Cookie": cookies}, timeout=60)
    return "Connect the tunnel" in reply.text  # as each revision says


def header_line(cookies):
    return f"127.0.0.1 Cookie: {cookies}"


def index_arguments(app, place):
    flags = [f"--include={glob}" for glob in app.include] + [f"--exclude={glob}" for glob in app.exclude]
    return ["index", *(place.url + start for start in app.starts), *flags, *LOOPBACK]


# The checks. Each yields what is wrong.


def squashed(text):
    """Letters and digits only, so that neither escapes nor line breaks hide a text."""
    return re.sub(r"[\W_]", "", unquote(html.unescape(text)))


def wanted(app):
    numbered = {f"ticket {number}": ticket.text for number, ticket in enumerate(app.tickets, 1)}
    return {HOME: HOME_TEXT} | PAGES | numbered


def crawl(app, place, cookies, index, limit):
    """A crawl that runs away is stopped early."""
    line = [*OURS, *index_arguments(app, place), "--index", index]
    variables, until = os.environ | {"WEB_SEARCH_HEADERS": header_line(cookies)}, time.monotonic() + CRAWL_SECONDS
    with open(place.folder / "crawl.log", "w+") as log:
        process = subprocess.Popen(line, env=variables, stdout=log, stderr=log, start_new_session=True)
        try:
            while process.poll() is None and time.monotonic() < until and len(place.proxy.requests) <= 2 * limit:
                time.sleep(0.1)
            code = process.poll()
        finally:
            stop(process)
        log.seek(0)
        if code != 0:
            yield f"the crawl {'had to be stopped' if code is None else f'exited with {code}'}: {log.read().strip()}"


def stored_pages(index):
    exists = index.exists() and index.stat().st_size  # a crawl that is stopped leaves an empty file
    return rows(index, "SELECT url, content FROM pages JOIN copies USING (id)") if exists else []


def check_stored(app, stored):
    contents = {url: squashed(content) for url, content in stored}
    for name, text in wanted(app).items():
        urls = [url for url, content in contents.items() if squashed(text) in content]
        if len(urls) != 1:
            yield f"{name} is stored {len(urls)} times {' '.join(urls)}"
    yield from (f"an old revision is stored: {url}" for url, content in contents.items() if OLD_WORD in content)


def check_answers(app, server):
    if not server.call("web_search", query=OLD_WORD).startswith("Nothing matched"):
        yield f"a search finds {OLD_WORD}"
    questions = {"how do I undo a release": "blue pool"}
    if app.tickets:
        questions["what to do when the boathouse door jams"] = "crowbar"
    for question, answer in questions.items():
        if answer not in server.call("web_search", query=question):
            yield f"the reply to {question!r} lacks {answer!r}"


VIEWS = [{"format": format, "full_page": whole} for format in ("markdown", "html") for whole in (False, True)]


def check_keys(app, place, cookies, server, stored):
    if not place.proxy.keys:
        yield "no key was seen in the application's own pages, so none could be looked for"
    secrets = set(re.findall(r"=([^;]{16,})", cookies))
    targets = [(url, False) for url, _ in stored] + [(place.url + path, True) for path in app.samples]
    leaks = {}
    for url, fresh in targets:
        for view in VIEWS:
            try:
                text = squashed(server.call("web_fetch", url=url, fresh=fresh, **view))
            except RuntimeError as error:
                yield f"web_fetch of {url} with {view}, fresh={fresh}, failed: {error}"
                continue
            if keys := [key for key in secrets | place.proxy.keys if squashed(key) in text]:
                leaks.setdefault(f"{view}, fresh={fresh}", []).append(f"{keys[0]} in {url}")
    yield from (f"web_fetch with {view} shows a key on {len(found)} pages: {found[0]}" for view, found in leaks.items())


def check_unharmed(app, place, cookies, before, after):
    if changed := sorted(name for name in before | after if before.get(name) != after.get(name)):
        yield f"the application's content has changed: {', '.join(changed)}"
    if not is_let_in(app, place, cookies):
        yield "the login no longer works"


def check(name):
    app, started = APPS[name], time.monotonic()
    with running(app) as (place, cookies, snapshot):
        index, before, limit = place.folder / "index.db", snapshot(), REQUESTS_PER_PAGE * len(wanted(app))
        place.proxy.requests.clear()
        problems = list(crawl(app, place, cookies, index, limit))
        made = list(place.proxy.requests)
        if len(made) > limit:
            problems.append(f"{len(made)} requests are more than {limit}")
        stored = stored_pages(index)
        problems += check_stored(app, stored) if stored else ["nothing is stored"]
        if stored:
            line = [*OURS, "--stdio", "--index", index, "--max-chars", "10000000", *LOOPBACK]  # no page comes in parts
            with Stdio(line, WEB_SEARCH_HEADERS=header_line(cookies)) as server:
                problems += check_answers(app, server)
                problems += check_keys(app, place, cookies, server, stored)
        problems += check_unharmed(app, place, cookies, before, snapshot())
    counts = f"{len(stored)} pages stored ({len(wanted(app))} wanted), {len(made)} requests (at most {limit})"
    print(f"{name}: {'FAILED' if problems else 'ok'}, {counts}, {time.monotonic() - started:.0f} s", flush=True)
    if problems:
        print(*(f"  - {problem}" for problem in problems), "  The crawl's requests:", sep="\n")
        print(*(f"    {request}" for request in made), sep="\n", flush=True)
    return not problems


def serve(name):
    with running(APPS[name]) as (place, cookies, _), suppress(KeyboardInterrupt):
        print(place.url, f"export WEB_SEARCH_HEADERS={shlex.quote(header_line(cookies))}", sep="\n")
        print(shlex.join([*OURS, *index_arguments(APPS[name], place), "--index", f"{name}.db"]), flush=True)
        shown = len(place.proxy.requests)
        while True:
            time.sleep(0.2)
            for request in place.proxy.requests[shown:]:
                print(request, flush=True)
                shown += 1


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("apps", nargs="*", metavar="APP", help=", ".join(APPS))
    parser.add_argument("--serve", choices=APPS)
    options = parser.parse_args()
    if unknown := set(options.apps) - set(APPS):
        parser.error(f"unknown: {', '.join(unknown)}")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the applications are stopped
    if options.serve:
        return serve(options.serve)
    failed = [name for name in options.apps or APPS if not check(name)]
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
