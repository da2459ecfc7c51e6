"""A real JupyterLab on loopback, open in headless Chromium."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
SETTINGS = {
    "notebook-extension/tracker": '{"windowingMode": "none"}',  # draw every cell
    "apputils-extension/notification": '{"fetchNews": "false"}',  # no question over the widgets
}
PATIENCE = 120_000  # milliseconds


@contextmanager
def open_notebook(notebook, folder, height=1400):
    """A page showing a notebook that lies under `folder`, which is JupyterLab's root, with its kernel idle."""
    for plugin, settings in SETTINGS.items():
        path = folder / "settings" / "@jupyterlab" / f"{plugin}.jupyterlab-settings"
        path.parent.mkdir(parents=True)
        path.write_text(settings)
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port, token = spare.getsockname()[1], secrets.token_hex()
    options = {
        "ip": "127.0.0.1",
        "port": port,
        "IdentityProvider.token": token,
        "LabApp.news_url": "None",
        "LabApp.check_for_updates_class": "jupyterlab.NeverCheckForUpdate",
        "LabApp.extension_manager": "readonly",
        "LabApp.expose_app_in_browser": True,
        "LabApp.user_settings_dir": folder / "settings",
        "LabApp.workspaces_dir": folder / "workspaces",
    }
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root"]
    command += [f"--{name}={value}" for name, value in options.items()]
    server = subprocess.Popen(command, cwd=folder, env=os.environ | {"JUPYTER_RUNTIME_DIR": str(folder / "runtime")})
    try:
        while not list((folder / "runtime").glob("jpserver-*.json")):
            assert server.poll() is None, "JupyterLab did not start"
            time.sleep(0.1)
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)
            page = browser.new_page(viewport={"width": 1100, "height": height})
            page.set_default_timeout(PATIENCE)
            page.goto(f"http://127.0.0.1:{port}/lab/tree/{notebook.relative_to(folder).as_posix()}?token={token}")
            wait_for_kernel(page)
            yield page
            browser.close()
    finally:
        server.terminate()
        server.wait()


def wait_for_kernel(page):
    page.wait_for_function("window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'")


def command(page, name):
    """Run one of JupyterLab's commands, and return once it has been carried out."""
    page.evaluate(f"window.jupyterapp.commands.execute('{name}').then(() => null)")


def restart_kernel(page):
    page.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    wait_for_kernel(page)
