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
# NCCL and an engine's workers talk through it, and Docker's own 64 MB are too few.
SHARED_MEMORY = "16gb"
# Not urllib, which would ask a proxy.
_PROBE = (
    'import http.client as h; c = h.HTTPConnection("{}", {}); c.request("GET", "/health"); '
    "assert c.getresponse().status == 200"
)


def with_gpus(devices: str | None) -> Json:
    """What reserves the GPUs that are listed as in CUDA_VISIBLE_DEVICES. The container numbers them from 0.

    Without a list it reserves all, so that `cuda:1` means what it does on the host.
    """
    which = {"device_ids": devices.replace(" ", "").split(",")} if devices else {"count": "all"}
    reservation = {"driver": "nvidia", **which, "capabilities": ["gpu"]}
    return {"deploy": {"resources": {"reservations": {"devices": [reservation]}}}, "shm_size": SHARED_MEMORY}


def health_check(host: str, port: int, startup_timeout: float) -> Json:
    test = ["CMD", "python3", "-Sc", _PROBE.format(host, port)]
    return {"test": test, "interval": "10s", "timeout": "10s", "start_period": f"{startup_timeout:.0f}s"}
