"""The methods that only sweep: reweighted min-sum, Jacobi and Gauss-Seidel."""
