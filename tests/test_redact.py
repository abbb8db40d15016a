import pytest

from nanoground.redact import without_secrets


@pytest.mark.parametrize(
    ("value", "stored"),
    [
        ("http://me:PW@host:80/v1?key=K&b=2", "http://***@host:80/v1?***"),
        ("--judge_url=https://me:P@/W#@host/v1", "--judge_url=https://***@host/v1"),
        ("https://host/v1?key=K@L", "https://host/v1?***"),
        ("me:PW@host/v1", "***@host/v1"),
        ("https://host/v1?api-version=2025-01-01&api-key=K", "https://host/v1?***"),
        ("srun --export=ALL,HF_TOKEN=abc,A=1 x --api-key 'a b'", "srun --export=ALL,HF_TOKEN=***,A=1 x --api-key ***"),
        ("sk-proj-abcdefghijklmnopqrstuvwx", "***"),
        ({"flags": {"urls": ["http://TOKEN@host"], "seed": 1}}, {"flags": {"urls": ["http://***@host"], "seed": 1}}),
    ],
)
def test_a_secret_is_masked(value, stored):
    assert without_secrets(value) == stored == without_secrets(stored)


@pytest.mark.parametrize(
    "value",
    [
        "http://localhost:8001/v1",
        "https://host/v1?api-version=2025-01-01",
        "random:lfm2-vl-tiny",
        "trl:/home/me@lab/rewards.py::fn:0.5",
        "runs/hf_qwen3_vl_2b_instruct_lora/final",
        "JUDGE_API_KEY",
        "--max_tokens 5",
        "What is it?Ask me@home.",
    ],
)
def test_other_values_stay(value):
    assert without_secrets(value) == value
