from widegauss.cli import main

main()
