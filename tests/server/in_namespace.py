"""Starts a server with the given arguments, uses it, and prints what it saw as JSON."""

import json
import re
import subprocess
import sys

from tests.server.programs import running


def chat(http, text):
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": 8, "temperature": 0}
    response = http.post("/v1/chat/completions", json=body | {"cache_prompt": False})
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]["content"]


def main():
    links_up = subprocess.check_output(["ip", "-oneline", "link", "show", "up"])
    assert not links_up, "this is not a new network namespace"
    subprocess.check_call(["ip", "link", "set", "lo", "up"])
    with running(*sys.argv[1:]) as program:
        seen = {"without key": program.http.get("/v1/models").status_code}
        seen["key"] = re.search(r"API key: (\S+)", program.log)[1]
        program.http.headers["authorization"] = f"Bearer {seen['key']}"
        seen["models"] = [each["id"] for each in program.http.get("/v1/models").json()["data"]]
        seen["ranks"] = len(program.status()["pids"])
        seen["replies"] = [chat(program.http, text) for text in ("hi", "longer " * 30, "hi")]
    print(json.dumps(seen | {"log": program.log}))


if __name__ == "__main__":
    main()
