from perdure_cli.main import main

main(prog_name="perdure")
