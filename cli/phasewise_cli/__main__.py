from phasewise_cli.main import main

main(prog_name="phasewise")
