from layerprof.cli import main

main()
