"""Checks that a program that only calls the API loads none of the rest of Handrail."""

import subprocess
import sys


def test_importing_the_client_loads_neither_the_sdk_nor_a_service():
    code = "import sys; from handrail import AsyncClient, Client; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    packages = {name.split(".")[1] for name in modules if name.startswith("handrail.")}
    assert "client" in packages
    assert packages <= {"client", "api", "core", "util"}
