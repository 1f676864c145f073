from types import SimpleNamespace

gm = SimpleNamespace(HEADLESS=False)
