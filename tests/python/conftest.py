from python_jobs import use_staged_package

use_staged_package()
