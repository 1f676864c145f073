"""A task of Inspect that needs no download: the model names a country's capital."""

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes

CAPITALS = {
    "Norway": "Oslo",
    "Peru": "Lima",
    "Kenya": "Nairobi",
    "Japan": "Tokyo",
    "Canada": "Ottawa",
    "Egypt": "Cairo",
    "Poland": "Warsaw",
    "Cuba": "Havana",
    "Nepal": "Kathmandu",
    "Ghana": "Accra",
}


@task  # type: ignore[untyped-decorator]
def capitals() -> Task:
    samples = [Sample(f"What is the capital of {land}?", target=city, id=land) for land, city in CAPITALS.items()]
    return Task(dataset=samples, scorer=includes())
