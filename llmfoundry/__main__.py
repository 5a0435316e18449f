from llmfoundry.cli.main import app

app(prog_name="llmfoundry")
