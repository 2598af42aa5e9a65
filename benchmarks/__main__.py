from benchmarks.compare.main import main

main()
