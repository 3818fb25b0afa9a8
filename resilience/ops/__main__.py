from resilience.ops.cli import main

main()
