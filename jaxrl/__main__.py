from jaxrl.cli.main import main

main()
