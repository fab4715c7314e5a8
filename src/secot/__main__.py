from secot.cli import main

main()
