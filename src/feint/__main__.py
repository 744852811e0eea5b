from feint.cli.app import app

app(prog_name="feint")
