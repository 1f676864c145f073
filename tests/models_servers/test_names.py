import pytest

from models_servers.hosted.names import is_same_model


@pytest.mark.parametrize(
    ("named", "replied", "expected"),
    [
        ("gpt-4o", "gpt-4o-2024-08-06", True),
        ("gpt-4", "gpt-4-0613", True),
        ("openai/gpt-4o", "GPT-4o-2024-08-06", True),
        ("claude-3-5-sonnet-latest", "claude-3-5-sonnet-20241022", True),
        ("gemini-1.5-pro", "models/gemini-1.5-pro-002", True),
        ("llama3", "llama3:latest", True),
        ("Qwen/Qwen3-4B", "Qwen/Qwen3-4B@main", True),
        ("gpt-4o", "gpt-4o-mini-2024-07-18", False),
        ("gpt-4", "gpt-4o", False),
        ("gpt-4o-2024-11-20", "gpt-4o-2024-08-06", False),
        ("claude-opus-4", "claude-opus-4-1", False),
        ("llama3:70b", "llama3:8b", False),
        ("first/final", "second/final", False),
        ("gpt-4o", "", False),
    ],
)
def test_names_of_one_model(named, replied, expected):
    assert is_same_model(named, replied) == is_same_model(replied, named) == expected
