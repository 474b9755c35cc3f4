from vattn.cli.main import main

main()
