from omop_prognosis.cli import main

main()
