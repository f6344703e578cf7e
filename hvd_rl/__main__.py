from hvd_rl.cli.main import main

main()
