// Package all registers every provider with package uverbs:
//
//	import _ "github.com/goverbs/goverbs/provider/all"
package all

import (
	_ "github.com/goverbs/goverbs/provider/efa"  // Amazon's Elastic Fabric Adapter
	_ "github.com/goverbs/goverbs/provider/mlx5" // ConnectX
	_ "github.com/goverbs/goverbs/provider/rxe"  // Soft-RoCE
	_ "github.com/goverbs/goverbs/provider/siw"  // Soft-iWARP
)
