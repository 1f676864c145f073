"""Parts of a Compose file that our own services and the engines both have."""

from ng_core.jsontext import Json

PROXIES = ["HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy"]
# Variables that say how to download, and hold no key.
DOWNLOADS = [
    *PROXIES,
    *("SSL_CERT_FILE", "HF_ENDPOINT", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_XET"),
    *("HF_HUB_DOWNLOAD_TIMEOUT", "HF_HUB_ETAG_TIMEOUT"),
]
CERTIFICATES = "${SSL_CERT_FILE:-/dev/null}:${SSL_CERT_FILE:-/run/no_certificates}:ro"
MODELS = "models:/models"
# Every device, so that `cuda:1` and a placement mean what they do on the host.
GPUS = {"resources": {"reservations": {"devices": [{"driver": "nvidia", "count": "all", "capabilities": ["gpu"]}]}}}
# Not urllib, which would ask a proxy.
_PROBE = (
    'import http.client as h; c = h.HTTPConnection("{}", {}); c.request("GET", "/health"); '
    "assert c.getresponse().status == 200"
)


def health_check(host: str, port: int, startup_timeout: float) -> Json:
    test = ["CMD", "python3", "-Sc", _PROBE.format(host, port)]
    return {"test": test, "interval": "10s", "timeout": "10s", "start_period": f"{startup_timeout:.0f}s"}
