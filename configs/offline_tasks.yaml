# For a site without a registry or downloads: every task starts from the image of `make base-image`, and pytest is
# called directly. Scores are then not those of the tasks' own images and scripts.
config_paths: [resources_servers/terminal_bench/configs/terminal_bench.yaml]
sandbox:
  images: {"*": rollmesh-base}
terminal_bench:
  network_tests: false
  test_command: >-
    if [ -e /tests/test_outputs.py ]; then pytest /tests/test_outputs.py;
    elif ls /tests/test_*.py; then pytest /tests/test_*.py;
    else bash /tests/*test*.sh; fi
