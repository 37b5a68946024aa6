from sarprune.cli import main

main()
