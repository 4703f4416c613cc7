from shardfit.cli import main

main()
